# Builds the example. CMakeLists.txt builds and installs the library.
# ORT is onnxruntime's prefix: a conda environment with onnxruntime-cpp, or an unpacked release.
ORT ?= /usr/local
OUTPUT ?= classify
CFLAGS ?= -std=c99 -O2 -Wall -Wextra -Werror

$(OUTPUT): classify.c bt_edge.c bt_edge.h
	$(CC) $(CFLAGS) $(addprefix -isystem $(ORT)/include,/ /onnxruntime /onnxruntime/core/session) classify.c bt_edge.c \
		-o $@ -L$(ORT)/lib -Wl,-rpath,$(abspath $(ORT))/lib -lonnxruntime
