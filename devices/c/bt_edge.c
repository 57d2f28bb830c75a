/* The file's graph prepares the voxels and decides. This only checks the file and moves buffers.
 *
 * Each static function that can fail returns whether it succeeded, and otherwise records why in its `call`.
 */
#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif
#include "bt_edge.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <onnxruntime_c_api.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define FORMAT "1"
#define CRC_KEY "bt_edge.crc32"
#define EXPORT_AGAIN "copy it again, or make one with `bt-export firmware`"
#define INT64 ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64
#define FLOAT ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT
#define DOUBLE ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE

enum { OLDEST_ORT_API = 20, CRC_DIGITS = 8, MOST_TENSORS = 16, MOST_THREADS = 1024, MOST_FEATURES = 1 << 28 };

static const struct voxel_type {
    char input[16];
    ONNXTensorElementDataType onnx;
    size_t bytes;
} VOXEL_TYPES[] = { /* in the order of bt_edge_type */
    {"voxels_uint8", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, 1},
    {"voxels_uint16", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16, 2},
    {"voxels_int16", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, 2},
    {"voxels_float32", FLOAT, 4},
};

/* An entry of the file's metadata, cut into lines. */
typedef struct {
    char *text;
    size_t count;
} lines;

struct bt_edge {
    const OrtApi *ort;
    OrtEnv *environment;
    OrtSession *session;
    OrtMemoryInfo *memory;
    OrtAllocator *allocator;
    lines labels, sequences, faults;
    size_t class_count;
    const struct voxel_type *frame_type; /* NULL in a file for series */
    int64_t frame_shape[2];
};

typedef struct {
    const bt_edge *model;
    bt_edge_error *error;
    bt_edge_code code;
} attempt;

typedef struct {
    const char *name;
    ONNXTensorElementDataType type;
    const void *data;
    size_t bytes, rank;
    int64_t shape[3];
} input;

/* Of type INT64 or FLOAT. `count` is the room at `data` before a run, and what is there after it. */
typedef struct {
    const char *name;
    ONNXTensorElementDataType type;
    void *data;
    size_t count;
} output;

/* Errors */

static attempt begin(const bt_edge *model, bt_edge_error *error) {
    if (error) error->message[0] = '\0';
    return (attempt){model, error, BT_EDGE_SUCCESS};
}

#ifdef __GNUC__
__attribute__((format(printf, 3, 4)))
#endif
static bool fail(attempt *call, bt_edge_code code, const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (call->error) vsnprintf(call->error->message, sizeof call->error->message, format, values);
    va_end(values);
    call->code = code;
    return false;
}

static bool out_of_memory(attempt *call) { return fail(call, BT_EDGE_OUT_OF_MEMORY, "out of memory; free some"); }

static bool damaged(attempt *call, const char *how) {
    return fail(call, BT_EDGE_BAD_FILE, "the model is damaged or is not a firmware file: %s; " EXPORT_AGAIN, how);
}

static bool ok(attempt *call, OrtStatus *status) {
    if (!status) return true;
    const OrtApi *ort = call->model->ort;
    const OrtErrorCode code = ort->GetErrorCode(status);
    const char *text = ort->GetErrorMessage(status);
    if (strstr(text, "bad_alloc") || strstr(text, "Failed to allocate")) {
        out_of_memory(call);
    } else if (code == ORT_INVALID_PROTOBUF || code == ORT_INVALID_GRAPH || code == ORT_NO_MODEL) {
        damaged(call, text);
    } else {
        fail(call, BT_EDGE_ENGINE_FAILED, "onnxruntime failed: %s", text);
    }
    ort->ReleaseStatus(status);
    return false;
}

/* The file and its metadata */

static bool read_file(attempt *call, const char *path, void **data, size_t *bytes) {
    struct stat facts;
    if (stat(path, &facts) == 0 && !(S_ISREG(facts.st_mode) && facts.st_size > 0 && facts.st_size < INT32_MAX)) {
        return fail(call, BT_EDGE_BAD_FILE, "%s is empty, over 2 GiB or not a plain file; " EXPORT_AGAIN, path);
    }
    FILE *file = fopen(path, "rb");
    if (!file) return fail(call, BT_EDGE_BAD_FILE, "%s can't be opened: %s", path, strerror(errno));
    *bytes = (size_t)facts.st_size;
    *data = malloc(*bytes);
    const bool is_read = *data && fread(*data, 1, *bytes, file) == *bytes;
    fclose(file);
    if (!*data) return out_of_memory(call);
    return is_read || fail(call, BT_EDGE_BAD_FILE, "%s can't be read to its end; " EXPORT_AGAIN, path);
}

/* A file's last entry is its CRC: the key, two bytes of protobuf, and the digits. */
static bool has_crc(const char *data, size_t bytes) {
    const size_t tail = strlen(CRC_KEY) + 2 + CRC_DIGITS;
    return bytes > tail && memcmp(data + bytes - tail, CRC_KEY, strlen(CRC_KEY)) == 0;
}

static bool crc_matches(const unsigned char *data, size_t bytes) {
    uint32_t table[256], crc = UINT32_MAX;
    char digits[CRC_DIGITS + 1];
    for (uint32_t byte = 0; byte < COUNT(table); byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320u : 0);
    }
    for (size_t at = 0; at < bytes - CRC_DIGITS; at++) crc = table[(crc ^ data[at]) & 0xFF] ^ crc >> 8;
    snprintf(digits, sizeof digits, "%08lx", (unsigned long)(crc ^ UINT32_MAX));
    return memcmp(data + bytes - CRC_DIGITS, digits, CRC_DIGITS) == 0;
}

/* The text is NULL if the file has no such entry. */
static bool read_lines(attempt *call, const char *key, lines *found) {
    const OrtApi *ort = call->model->ort;
    OrtModelMetadata *all = NULL;
    const bool is_read =
        ok(call, ort->SessionGetModelMetadata(call->model->session, &all)) &&
        ok(call, ort->ModelMetadataLookupCustomMetadataMap(all, call->model->allocator, key, &found->text));
    ort->ReleaseModelMetadata(all);
    for (char *at = is_read ? found->text : NULL; at && *at; found->count++) {
        at = strchr(at, '\n');
        if (at) *at++ = '\0';
    }
    return is_read;
}

static bool require_lines(attempt *call, const char *key, lines *found) {
    return read_lines(call, key, found) && (found->text || damaged(call, "it lacks a firmware file's metadata"));
}

static const char *line(const lines *all, int64_t number) {
    if (number < 0 || (uint64_t)number >= all->count) return NULL;
    const char *text = all->text;
    while (number--) text += strlen(text) + 1;
    return text;
}

static void free_lines(const bt_edge *model, lines *all) {
    if (all->text) model->allocator->Free(model->allocator, all->text);
}

/* Running the graph */

static bool copy_output(attempt *call, OrtValue *value, output *wanted) {
    const OrtApi *ort = call->model->ort;
    OrtTensorTypeAndShapeInfo *facts = NULL;
    ONNXTensorElementDataType type;
    size_t count;
    void *data;
    const bool is_read = ok(call, ort->GetTensorTypeAndShape(value, &facts)) &&
                         ok(call, ort->GetTensorElementType(facts, &type)) &&
                         ok(call, ort->GetTensorShapeElementCount(facts, &count)) &&
                         ok(call, ort->GetTensorMutableData(value, &data));
    ort->ReleaseTensorTypeAndShapeInfo(facts);
    if (!is_read) return false;
    if (type != wanted->type || count == 0 || count > wanted->count) {
        return fail(call, BT_EDGE_BAD_FILE, "the model gives %zu values as %s; expected 1 to %zu, of the usual type",
                    count, wanted->name, wanted->count);
    }
    memcpy(wanted->data, data, count * (type == INT64 ? sizeof(int64_t) : sizeof(float)));
    wanted->count = count;
    return true;
}

/* The inputs are read where they lie. */
static bool run(attempt *call, const input *inputs, size_t input_count, output *outputs, size_t output_count) {
    const bt_edge *model = call->model;
    const OrtApi *ort = model->ort;
    const char *input_names[MOST_TENSORS], *output_names[MOST_TENSORS];
    OrtValue *given[MOST_TENSORS] = {NULL}, *found[MOST_TENSORS] = {NULL};
    bool is_ok = true;
    for (size_t i = 0; is_ok && i < input_count; i++) {
        const input *one = &inputs[i];
        input_names[i] = one->name;
        is_ok = ok(call, ort->CreateTensorWithDataAsOrtValue(model->memory, (void *)(uintptr_t)one->data, one->bytes,
                                                             one->shape, one->rank, one->type, &given[i]));
    }
    for (size_t i = 0; i < output_count; i++) output_names[i] = outputs[i].name;
    is_ok = is_ok && ok(call, ort->Run(model->session, NULL, input_names, (const OrtValue *const *)given, input_count,
                                       output_names, output_count, found));
    for (size_t i = 0; is_ok && i < output_count; i++) is_ok = copy_output(call, found[i], &outputs[i]);
    for (size_t i = 0; i < MOST_TENSORS; i++) {
        ort->ReleaseValue(given[i]);
        ort->ReleaseValue(found[i]);
    }
    return is_ok;
}

static bool check_buffer(attempt *call, const void *data, size_t bytes, const struct voxel_type *type, uint64_t count) {
    if (!data || (uintptr_t)data % type->bytes) {
        return fail(call, BT_EDGE_BAD_ARGUMENT, "the pixels are NULL or misaligned; expected a buffer of their type");
    }
    return bytes == count * type->bytes ||
           fail(call, BT_EDGE_BAD_ARGUMENT, "%zu bytes are not one %s; expected %llu", bytes,
                call->model->frame_type ? "frame of the model's matrix" : "series of this matrix and type",
                (unsigned long long)(count * type->bytes));
}

static bool check_series(attempt *call, const bt_edge_series *series) {
    const size_t sides[] = {series->columns, series->rows, series->slices};
    for (size_t axis = 0; axis < COUNT(sides); axis++) {
        if (sides[axis] < 1 || sides[axis] > BT_EDGE_MAX_SIDE) {
            return fail(call, BT_EDGE_BAD_ARGUMENT, "found %zu slices of %zu x %zu pixels; expected 1 to %d of each",
                        series->slices, series->columns, series->rows, BT_EDGE_MAX_SIDE);
        }
    }
    if (series->type < BT_EDGE_UINT8 || series->type > BT_EDGE_FLOAT32) {
        return fail(call, BT_EDGE_BAD_ARGUMENT, "the type is %d; expected one of bt_edge_type", (int)series->type);
    }
    if (!series->positions_mm) {
        return fail(call, BT_EDGE_BAD_ARGUMENT, "positions_mm is NULL; expected three numbers for each slice");
    }
    return check_buffer(call, series->voxels, series->voxel_bytes, &VOXEL_TYPES[series->type - BT_EDGE_UINT8],
                        (uint64_t)series->columns * series->rows * series->slices);
}

static bool run_series(attempt *call, const bt_edge_series *series, output *outputs, size_t output_count) {
    if (!check_series(call, series)) return false;
    const int64_t slices = (int64_t)series->slices, rows = (int64_t)series->rows, columns = (int64_t)series->columns;
    const bool is_incomplete = series->is_incomplete != 0;
    enum { GEOMETRY_INPUTS = 4 };
    input inputs[GEOMETRY_INPUTS + COUNT(VOXEL_TYPES)] = {
        {"orientation", DOUBLE, series->orientation, sizeof series->orientation, 1, {6}},
        {"pixel_spacing_mm", DOUBLE, series->pixel_spacing_mm, sizeof series->pixel_spacing_mm, 1, {2}},
        {"positions_mm", DOUBLE, series->positions_mm, series->slices * 3 * sizeof(double), 2, {slices, 3}},
        {"is_incomplete", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, &is_incomplete, sizeof is_incomplete, 0, {0}},
    };
    for (size_t i = 0; i < COUNT(VOXEL_TYPES); i++) {
        const struct voxel_type *type = &VOXEL_TYPES[i];
        const input filled = {type->input, type->onnx, series->voxels, series->voxel_bytes, 3, {slices, rows, columns}};
        const input empty = {type->input, type->onnx, series->voxels, 0, 3, {0, 0, 0}};
        inputs[GEOMETRY_INPUTS + i] = i + BT_EDGE_UINT8 == series->type ? filled : empty;
    }
    return run(call, inputs, COUNT(inputs), outputs, output_count);
}

static bool run_frame(attempt *call, const void *frame, size_t bytes, output *outputs, size_t output_count) {
    const struct voxel_type *type = call->model->frame_type;
    const int64_t *shape = call->model->frame_shape;
    const input given = {"frame", type->onnx, frame, bytes, 2, {shape[0], shape[1]}};
    return check_buffer(call, frame, bytes, type, (uint64_t)(shape[0] * shape[1])) &&
           run(call, &given, 1, outputs, output_count);
}

/* The self-test */

/* The entry is the side of a square slice, and then its pixels. */
static bool run_stored_slice(attempt *call, output *outputs, size_t output_count) {
    static const double origin_mm[3];
    lines stored = {NULL, 0};
    if (!require_lines(call, "self_test_slice", &stored)) return false;
    char *text = stored.text;
    const size_t side = strtoul(text, &text, 10), count = side <= BT_EDGE_MAX_SIDE ? side * side : 0;
    uint8_t *pixels = malloc(count + 1);
    for (size_t i = 0; pixels && i < count; i++) pixels[i] = (uint8_t)strtoul(text, &text, 10);
    const bt_edge_series series = {pixels, count, BT_EDGE_UINT8, side, side, 1,
                                   {1, 0, 0, 0, 1, 0}, {1, 1}, origin_mm, 0};
    const bool is_ok = pixels ? run_series(call, &series, outputs, output_count) : out_of_memory(call);
    free(pixels);
    free_lines(call->model, &stored);
    return is_ok;
}

static bool run_frame_beside(attempt *call, const char *path, output *outputs, size_t output_count) {
    if (!path) return fail(call, BT_EDGE_BAD_FILE, "a file for frames needs its .raw file; open it with bt_edge_open");
    const size_t room = strlen(path) + sizeof ".raw";
    char *frame_path = malloc(room);
    void *frame = NULL;
    size_t bytes = 0;
    if (!frame_path) return out_of_memory(call);
    snprintf(frame_path, room, "%s.raw", path);
    const bool is_ok =
        read_file(call, frame_path, &frame, &bytes) && run_frame(call, frame, bytes, outputs, output_count);
    if (call->code == BT_EDGE_BAD_ARGUMENT) {
        fail(call, BT_EDGE_BAD_FILE, "%s is not one frame of the model's matrix; " EXPORT_AGAIN, frame_path);
    }
    free(frame);
    free(frame_path);
    return is_ok;
}

/* `stored` is the tolerance, a step, and every step'th feature. */
static bool check_features(attempt *call, char *stored, const char *path, size_t *class_count) {
    const double tolerance = strtod(stored, &stored);
    const size_t step = strtoul(stored, &stored, 10);
    size_t numbers = 0;
    for (const char *at = stored; *at; at++) numbers += *at == ' ';
    if (!step || !numbers || numbers > MOST_FEATURES / step) return damaged(call, "its self-test can't be read");

    float probabilities[BT_EDGE_MAX_CLASSES], *features = malloc(numbers * step * sizeof *features);
    if (!features) return out_of_memory(call);
    output outputs[] = {{"features", FLOAT, features, numbers * step},
                        {"probabilities", FLOAT, probabilities, COUNT(probabilities)}};
    const bool has_run = call->model->frame_type ? run_frame_beside(call, path, outputs, COUNT(outputs))
                                                 : run_stored_slice(call, outputs, COUNT(outputs));
    double error = 0, size = 0;
    for (size_t i = 0; has_run && i < outputs[0].count; i += step) {
        const double expected = strtod(stored, &stored);
        error += (features[i] - expected) * (features[i] - expected);
        size += expected * expected;
    }
    free(features);
    *class_count = outputs[1].count;
    return has_run && (error <= tolerance * tolerance * size ||
                       fail(call, BT_EDGE_SELF_TEST_FAILED, "the self-test failed; use an FP32 model on this device"));
}

static bool self_test(attempt *call, bt_edge *model, const char *path) {
    lines stored = {NULL, 0};
    if (!require_lines(call, "self_test", &stored)) return false;
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0); /* the program's may want decimal commas */
    if (plain) {
        const locale_t before = uselocale(plain);
        check_features(call, stored.text, path, &model->class_count);
        uselocale(before);
        freelocale(plain);
    } else {
        out_of_memory(call);
    }
    free_lines(model, &stored);
    return call->code == BT_EDGE_SUCCESS;
}

/* Opening */

static bool start_engine(attempt *call, bt_edge *model, const void *data, size_t bytes, int threads) {
    /* Newer builds report usage unless this is set before their first environment is made. */
    const char *silence = getenv("ORT_DISABLE_TELEMETRY");
    if (!(silence && strcmp(silence, "1") == 0) && setenv("ORT_DISABLE_TELEMETRY", "1", 1)) return out_of_memory(call);
    const OrtApi *ort = model->ort = OrtGetApiBase()->GetApi(OLDEST_ORT_API);
    if (!ort) {
        return fail(call, BT_EDGE_ENGINE_FAILED, "found onnxruntime %s; expected 1.%d or later",
                    OrtGetApiBase()->GetVersionString(), OLDEST_ORT_API);
    }
    OrtSessionOptions *options = NULL;
    const bool is_ok =
        ok(call, ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "bt-edge", &model->environment)) &&
        ok(call, ort->DisableTelemetryEvents(model->environment)) &&
        ok(call, ort->GetAllocatorWithDefaultOptions(&model->allocator)) &&
        ok(call, ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &model->memory)) &&
        ok(call, ort->CreateSessionOptions(&options)) &&
        ok(call, ort->SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL)) &&
        ok(call, ort->SetIntraOpNumThreads(options, threads)) &&
        ok(call, ort->AddSessionConfigEntry(options, "session.force_spinning_stop", "1")) && /* idle between calls */
        ok(call, ort->DisableMemPattern(options)) && /* it would keep a plan for every matrix */
        ok(call, ort->DisableCpuMemArena(options)) && /* it would keep what the largest series took */
        ok(call, ort->CreateSessionFromArray(model->environment, data, bytes, options, &model->session));
    ort->ReleaseSessionOptions(options);
    return is_ok;
}

static bool read_frame_input(attempt *call, bt_edge *model) {
    const OrtApi *ort = model->ort;
    OrtTypeInfo *given = NULL;
    const OrtTensorTypeAndShapeInfo *tensor = NULL;
    ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    int64_t *shape = model->frame_shape;
    const bool is_read = ok(call, ort->SessionGetInputTypeInfo(model->session, 0, &given)) &&
                         ok(call, ort->CastTypeInfoToTensorInfo(given, &tensor)) &&
                         (!tensor || (ok(call, ort->GetTensorElementType(tensor, &type)) &&
                                      ok(call, ort->GetDimensions(tensor, shape, COUNT(model->frame_shape)))));
    ort->ReleaseTypeInfo(given);
    for (size_t i = 0; i < COUNT(VOXEL_TYPES); i++) {
        if (VOXEL_TYPES[i].onnx == type) model->frame_type = &VOXEL_TYPES[i];
    }
    const bool is_matrix = shape[0] > 0 && shape[0] <= BT_EDGE_MAX_SIDE && shape[1] > 0 && shape[1] <= BT_EDGE_MAX_SIDE;
    return is_read && ((model->frame_type && is_matrix) || damaged(call, "it takes neither a series nor a frame"));
}

/* The first files for frames have no CRC. */
static bool read_kind(attempt *call, bt_edge *model, bool is_sealed) {
    lines format = {NULL, 0};
    if (!require_lines(call, "classes", &model->labels) || !read_lines(call, "bt_edge.firmware", &format)) return false;
    if (!format.text) return read_frame_input(call, model);
    if (strcmp(format.text, FORMAT) != 0) {
        fail(call, BT_EDGE_BAD_FILE, "the file has firmware format %s; this library reads " FORMAT ", so upgrade it",
             format.text);
    } else if (!is_sealed) {
        damaged(call, "it has no checksum at its end");
    }
    free_lines(model, &format);
    return call->code == BT_EDGE_SUCCESS && require_lines(call, "sequences", &model->sequences) &&
           require_lines(call, "faults", &model->faults);
}

static bool open_bytes(attempt *call, const void *data, size_t bytes, const char *path, int threads, bt_edge **opened) {
    if (threads < 1 || threads > MOST_THREADS) {
        return fail(call, BT_EDGE_BAD_ARGUMENT, "threads is %d; expected 1 to %d", threads, MOST_THREADS);
    }
    if (bytes == 0 || bytes >= INT32_MAX) return damaged(call, "it is empty or over 2 GiB");
    const bool is_sealed = has_crc(data, bytes);
    if (is_sealed && !crc_matches(data, bytes)) return damaged(call, "its checksum is wrong");
    bt_edge *model = calloc(1, sizeof *model);
    if (!(call->model = model)) return out_of_memory(call);
    if (start_engine(call, model, data, bytes, threads) && read_kind(call, model, is_sealed) &&
        self_test(call, model, path)) {
        *opened = model;
        return true;
    }
    bt_edge_close(model);
    return false;
}

static bool can_open(attempt *call, const void *source, bt_edge **model) {
    if (model) *model = NULL;
    return (source && model) ||
           fail(call, BT_EDGE_BAD_ARGUMENT, "found NULL; expected a file, and a place for the model");
}

bt_edge_code bt_edge_open(const char *path, int threads, bt_edge **model, bt_edge_error *error) {
    attempt call = begin(NULL, error);
    void *data = NULL;
    size_t bytes = 0;
    if (can_open(&call, path, model) && read_file(&call, path, &data, &bytes)) {
        open_bytes(&call, data, bytes, path, threads, model);
    }
    free(data);
    return call.code;
}

bt_edge_code bt_edge_open_memory(const void *data, size_t bytes, int threads, bt_edge **model, bt_edge_error *error) {
    attempt call = begin(NULL, error);
    if (can_open(&call, data, model)) open_bytes(&call, data, bytes, NULL, threads, model);
    return call.code;
}

void bt_edge_close(bt_edge *model) {
    if (model && model->ort) {
        free_lines(model, &model->labels);
        free_lines(model, &model->sequences);
        free_lines(model, &model->faults);
        model->ort->ReleaseSession(model->session);
        model->ort->ReleaseMemoryInfo(model->memory);
        model->ort->ReleaseEnv(model->environment);
    }
    free(model);
}

/* Classifying */

static bt_edge_result no_result(void) {
    bt_edge_result result = {.status = BT_EDGE_STATUS_ERROR, .tumour_probability = NAN};
    result.lesion = (bt_edge_lesion){NAN, NAN, NAN, {NAN, NAN, NAN}, -1};
    for (size_t i = 0; i < COUNT(result.probabilities); i++) result.probabilities[i] = NAN;
    return result;
}

static bool can_classify(attempt *call, const void *scan, bool is_frame, bt_edge_result *result) {
    if (result) *result = no_result();
    if (!call->model || !scan || !result) {
        return fail(call, BT_EDGE_BAD_ARGUMENT, "found NULL; expected an open model, a scan and a result");
    }
    return is_frame == (call->model->frame_type != NULL) ||
           fail(call, BT_EDGE_BAD_ARGUMENT, "the model takes %s; export it %s --matrix",
                is_frame ? "series, not frames" : "frames, not series", is_frame ? "with" : "without");
}

static bt_edge_status as_status(int64_t number) {
    return number >= 0 && number < BT_EDGE_STATUS_ERROR ? (bt_edge_status)number : BT_EDGE_STATUS_ERROR;
}

bt_edge_code bt_edge_classify(const bt_edge *model, const bt_edge_series *series, bt_edge_result *result,
                              bt_edge_error *error) {
    attempt call = begin(model, error);
    bt_edge_result found = no_result();
    int64_t fault, status, label, reasons, sequence, lesion_count, lesion_slice;
    output outputs[] = {
        {"fault", INT64, &fault, 1},
        {"status", INT64, &status, 1},
        {"label", INT64, &label, 1},
        {"reasons", INT64, &reasons, 1},
        {"sequence", INT64, &sequence, 1},
        {"probabilities", FLOAT, found.probabilities, COUNT(found.probabilities)},
        {"tumour_probability", FLOAT, &found.tumour_probability, 1},
        {"lesion_count", INT64, &lesion_count, 1},
        {"lesion_probability", FLOAT, &found.lesion.probability, 1},
        {"lesion_volume_ml", FLOAT, &found.lesion.volume_ml, 1},
        {"lesion_diameter_mm", FLOAT, &found.lesion.diameter_mm, 1},
        {"lesion_centre_mm", FLOAT, found.lesion.centre_mm, COUNT(found.lesion.centre_mm)},
        {"lesion_slice", INT64, &lesion_slice, 1},
    };
    if (!can_classify(&call, series, false, result) || !run_series(&call, series, outputs, COUNT(outputs))) {
        return call.code;
    }
    if (line(&model->faults, fault)) {
        fail(&call, BT_EDGE_BAD_GEOMETRY, "%s", line(&model->faults, fault));
        return call.code;
    }
    found.status = as_status(status);
    found.reasons = (uint32_t)reasons;
    found.label = line(&model->labels, label);
    found.sequence = line(&model->sequences, sequence);
    found.lesion_count = (int32_t)lesion_count;
    found.lesion.slice = (int32_t)lesion_slice;
    *result = found;
    return BT_EDGE_SUCCESS;
}

bt_edge_code bt_edge_classify_frame(const bt_edge *model, const void *frame, size_t bytes, bt_edge_result *result,
                                    bt_edge_error *error) {
    attempt call = begin(model, error);
    float probabilities[BT_EDGE_MAX_CLASSES];
    int64_t status, label;
    output outputs[] = {
        {"probabilities", FLOAT, probabilities, COUNT(probabilities)},
        {"status", INT64, &status, 1},
        {"label", INT64, &label, 1},
    };
    if (can_classify(&call, frame, true, result) && run_frame(&call, frame, bytes, outputs, COUNT(outputs))) {
        result->status = as_status(status);
        result->label = line(&model->labels, label);
        if (result->label) memcpy(result->probabilities, probabilities, outputs[0].count * sizeof *probabilities);
    }
    return call.code;
}

/* Names and sizes */

size_t bt_edge_frame_bytes(const bt_edge *model) {
    if (!model || !model->frame_type) return 0;
    return (size_t)(model->frame_shape[0] * model->frame_shape[1]) * model->frame_type->bytes;
}

size_t bt_edge_class_count(const bt_edge *model) { return model ? model->class_count : 0; }

const char *bt_edge_class_name(const bt_edge *model, size_t index) {
    return index < bt_edge_class_count(model) ? line(&model->labels, (int64_t)index) : NULL;
}

const char *bt_edge_status_name(bt_edge_status status) {
    static const char names[][16] = {"ok", "uncertain", "rejected", "error"};
    return (size_t)status < COUNT(names) ? names[status] : NULL;
}

const char *bt_edge_reason_name(uint32_t reason) {
    static const char names[][24] = {
        "unreadable",     "model_failure",   "too_small",             "blank",                "not_brain",
        "low_confidence", "incomplete",      "little_brain",          "short_extent",         "cut_off",
        "unseen_stretch", "tumour_evidence", "sequence_cannot_clear", "not_fitted_on_series", "leaking_split",
    };
    for (size_t bit = 0; bit < COUNT(names); bit++) {
        if (reason == UINT32_C(1) << bit) return names[bit];
    }
    return NULL;
}
