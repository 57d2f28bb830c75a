/* Classify raw frames with a file from `bt-export firmware`, on onnxruntime's C API.
 *
 *     classify frame.onnx FRAME.raw...
 *
 * It first checks this device against the model's stored answer to frame.onnx.raw. Then it prints a line for each frame:
 * the status, the label and the probabilities. A research aid, not a medical device.
 */
#define _POSIX_C_SOURCE 200809L
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STATUS, LABEL, PROBABILITIES, FEATURES, OUTPUTS };

static const OrtApi *ort;
static OrtSession *session;
static OrtAllocator *allocator;
static OrtValue *frame, *outputs[OUTPUTS];

static void fail(const char *what, const char *why) {
    fprintf(stderr, "classify: %s: %s\n", what, why);
    exit(2);
}

static void check(OrtStatus *status) {
    if (status) fail("onnxruntime", ort->GetErrorMessage(status));
}

static void *data(OrtValue *value) {
    void *start;
    check(ort->GetTensorMutableData(value, &start));
    return start;
}

static size_t count(OrtValue *value) {
    OrtTensorTypeAndShapeInfo *shape;
    size_t elements;
    check(ort->GetTensorTypeAndShape(value, &shape));
    check(ort->GetTensorShapeElementCount(shape, &elements));
    ort->ReleaseTensorTypeAndShapeInfo(shape);
    return elements;
}

static char *metadata(const char *key) {
    OrtModelMetadata *all;
    char *value;
    check(ort->SessionGetModelMetadata(session, &all));
    check(ort->ModelMetadataLookupCustomMetadataMap(all, allocator, key, &value));
    ort->ReleaseModelMetadata(all);
    if (!value) fail("the model", "expected a file from `bt-export firmware`");
    return value;
}

/* Allocates the one input buffer, and returns its size in bytes. */
static size_t make_frame(void) {
    OrtTypeInfo *input;
    const OrtTensorTypeAndShapeInfo *tensor;
    ONNXTensorElementDataType type;
    int64_t shape[2];
    check(ort->SessionGetInputTypeInfo(session, 0, &input));
    check(ort->CastTypeInfoToTensorInfo(input, &tensor));
    check(ort->GetTensorElementType(tensor, &type));
    check(ort->GetDimensions(tensor, shape, 2));
    ort->ReleaseTypeInfo(input);
    check(ort->CreateTensorAsOrtValue(allocator, shape, 2, type, &frame));
    return count(frame) * (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT ? 4 : type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 ? 1 : 2);
}

/* In firmware, the scanner fills data(frame) in place of the file. The outputs' buffers are reused from call to call. */
static void run(const char *path, size_t bytes) {
    static const char *input = "frame", *names[OUTPUTS] = {"status", "label", "probabilities", "features"};
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "can't be opened");
    if (fread(data(frame), 1, bytes, file) != bytes || fgetc(file) != EOF) fail(path, "is not one frame of the model's matrix");
    fclose(file);
    check(ort->Run(session, NULL, &input, (const OrtValue *const *)&frame, 1, names, OUTPUTS, outputs));
}

/* `stored` is the tolerance, a step, and every step'th feature. */
static void check_features(char *stored) {
    double tolerance = strtod(stored, &stored), error = 0, size = 0;
    size_t step = strtoul(stored, &stored, 10), features = count(outputs[FEATURES]);
    const float *found = data(outputs[FEATURES]);
    for (size_t i = 0; i < features; i += step) {
        double expected = strtod(stored, &stored);
        error += (found[i] - expected) * (found[i] - expected);
        size += expected * expected;
    }
    if (!(error <= tolerance * tolerance * size)) fail("the self-test", "failed; use an FP32 model on this device");
}

static void print_class(const char *classes, int64_t label) {
    while (label-- > 0) classes = strchr(classes, '\n') + 1;
    printf("\t%.*s", (int)strcspn(classes, "\n"), classes);
}

int main(int argc, char **argv) {
    static const char *statuses[] = {"ok", "uncertain", "rejected"};
    OrtEnv *environment;
    OrtSessionOptions *options;
    char test_frame[4096];
    if (argc < 2) fail("usage", "classify MODEL.onnx [FRAME.raw...]");

    /* Newer builds report usage unless this is set before the environment is made. */
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
    if (!(ort = OrtGetApiBase()->GetApi(ORT_API_VERSION))) fail("onnxruntime", "is older than its header");
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "bt-edge", &environment));
    check(ort->DisableTelemetryEvents(environment));
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, 1));
    check(ort->CreateSession(environment, argv[1], options, &session));
    check(ort->GetAllocatorWithDefaultOptions(&allocator));

    char *stored = metadata("self_test"), *classes = metadata("classes");
    size_t bytes = make_frame();
    snprintf(test_frame, sizeof test_frame, "%s.raw", argv[1]);
    run(test_frame, bytes);
    check_features(stored);
    fputs("classify: the self-test passed\n", stderr);

    for (int i = 2; i < argc; i++) {
        run(argv[i], bytes);
        const int64_t label = *(int64_t *)data(outputs[LABEL]);
        const float *probabilities = data(outputs[PROBABILITIES]);
        fputs(statuses[*(int64_t *)data(outputs[STATUS])], stdout);
        if (label >= 0) print_class(classes, label);
        for (size_t c = 0; label >= 0 && c < count(outputs[PROBABILITIES]); c++) printf("\t%.6f", probabilities[c]);
        if (putchar('\n') == EOF || fflush(stdout)) fail("the output", "can't be written");
    }

    allocator->Free(allocator, stored);
    allocator->Free(allocator, classes);
    for (int i = 0; i < OUTPUTS; i++) ort->ReleaseValue(outputs[i]);
    ort->ReleaseValue(frame);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(environment);
    return 0;
}
