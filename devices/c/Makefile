# ORT is onnxruntime's prefix: a conda environment with onnxruntime-cpp, or an unpacked release.
ORT ?= /usr/local
OUTPUT ?= classify
CFLAGS ?= -std=c99 -O2 -Wall -Wextra -Werror

$(OUTPUT): classify.c
	$(CC) $(CFLAGS) -I$(ORT)/include -I$(ORT)/include/onnxruntime -I$(ORT)/include/onnxruntime/core/session $< -o $@ \
		-L$(ORT)/lib -Wl,-rpath,$(abspath $(ORT))/lib -lonnxruntime
