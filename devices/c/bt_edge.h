/* Classify brain MRI with a file from `bt-export firmware`. A research aid, not a medical device.
 *
 * docs/c-library.md is the reference. No function exits, prints or keeps a pointer that it was given.
 */
#ifndef BT_EDGE_H
#define BT_EDGE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BT_EDGE_MAX_CLASSES 64
#define BT_EDGE_MAX_SIDE 32768

/* An open model. Several threads may classify with it at once. */
typedef struct bt_edge bt_edge;

typedef enum bt_edge_code {
    BT_EDGE_SUCCESS = 0,
    BT_EDGE_BAD_ARGUMENT = 1,
    BT_EDGE_BAD_GEOMETRY = 2,
    BT_EDGE_BAD_FILE = 3,
    BT_EDGE_SELF_TEST_FAILED = 4,
    BT_EDGE_OUT_OF_MEMORY = 5,
    BT_EDGE_ENGINE_FAILED = 6
} bt_edge_code;

/* What went wrong, and what to do. Every function that takes one also takes NULL. */
typedef struct bt_edge_error {
    char message[512];
} bt_edge_error;

typedef enum bt_edge_type {
    BT_EDGE_UINT8 = 1,
    BT_EDGE_UINT16 = 2,
    BT_EDGE_INT16 = 3,
    BT_EDGE_FLOAT32 = 4
} bt_edge_type;

/* Parallel slices of one acquisition, in any order. The geometry is DICOM's: to the left, the back and the top. */
typedef struct bt_edge_series {
    const void *voxels; /* slice by slice and row by row, with no padding; higher is brighter */
    size_t voxel_bytes; /* the size of that buffer */
    bt_edge_type type;
    size_t columns, rows, slices;
    double orientation[6];      /* ImageOrientationPatient: the direction along a row, and then down a column */
    double pixel_spacing_mm[2]; /* PixelSpacing: between rows, and then between columns */
    const double *positions_mm; /* ImagePositionPatient: x, y and z of each slice's first pixel */
    int is_incomplete;          /* not 0 if slices are known to be missing; the answer is then never OK */
} bt_edge_series;

typedef enum bt_edge_status {
    BT_EDGE_STATUS_OK = 0,
    BT_EDGE_STATUS_UNCERTAIN = 1,
    BT_EDGE_STATUS_REJECTED = 2,
    BT_EDGE_STATUS_ERROR = 3
} bt_edge_status;

typedef enum bt_edge_reason {
    BT_EDGE_REASON_UNREADABLE = 1 << 0,
    BT_EDGE_REASON_MODEL_FAILURE = 1 << 1,
    BT_EDGE_REASON_TOO_SMALL = 1 << 2,
    BT_EDGE_REASON_BLANK = 1 << 3,
    BT_EDGE_REASON_NOT_BRAIN = 1 << 4,
    BT_EDGE_REASON_LOW_CONFIDENCE = 1 << 5,
    BT_EDGE_REASON_INCOMPLETE = 1 << 6,
    BT_EDGE_REASON_LITTLE_BRAIN = 1 << 7,
    BT_EDGE_REASON_SHORT_EXTENT = 1 << 8,
    BT_EDGE_REASON_CUT_OFF = 1 << 9,
    BT_EDGE_REASON_UNSEEN_STRETCH = 1 << 10,
    BT_EDGE_REASON_TUMOUR_EVIDENCE = 1 << 11,
    BT_EDGE_REASON_SEQUENCE_CANNOT_CLEAR = 1 << 12,
    BT_EDGE_REASON_NOT_FITTED_ON_SERIES = 1 << 13,
    BT_EDGE_REASON_LEAKING_SPLIT = 1 << 14
} bt_edge_reason;

typedef struct bt_edge_lesion {
    float probability;
    float volume_ml;
    float diameter_mm;  /* the longest, in any direction */
    float centre_mm[3]; /* in the frame of `positions_mm` */
    int32_t slice;      /* which of the given slices shows it, from 0; or -1 */
} bt_edge_lesion;

/* What is not known is NULL or NaN. The strings belong to the model, and last until it is closed. */
typedef struct bt_edge_result {
    bt_edge_status status;
    uint32_t reasons;  /* the bits of bt_edge_reason */
    const char *label; /* a class, or "tumor" where the type is in doubt */
    const char *sequence;
    float tumour_probability;
    float probabilities[BT_EDGE_MAX_CLASSES]; /* in the order of bt_edge_class_name */
    int32_t lesion_count;
    bt_edge_lesion lesion; /* the most likely one */
} bt_edge_result;

/* Checks the file, and runs its self-test. With one thread, the library starts none. On failure, *model is NULL. */
bt_edge_code bt_edge_open(const char *path, int threads, bt_edge **model, bt_edge_error *error);

/* The same for the bytes of a file for series, which may be freed afterwards. */
bt_edge_code bt_edge_open_memory(const void *data, size_t bytes, int threads, bt_edge **model, bt_edge_error *error);

/* On failure, the result has BT_EDGE_STATUS_ERROR and no label. */
bt_edge_code bt_edge_classify(const bt_edge *model, const bt_edge_series *series, bt_edge_result *result,
                              bt_edge_error *error);

/* Takes NULL too. */
void bt_edge_close(bt_edge *model);

size_t bt_edge_class_count(const bt_edge *model);

/* These three give NULL for a value that has no name. */
const char *bt_edge_class_name(const bt_edge *model, size_t index);
const char *bt_edge_status_name(bt_edge_status status);
const char *bt_edge_reason_name(uint32_t reason);

/* A file that was made with --matrix takes single upright frames, of this size. For any other, it is 0. */
size_t bt_edge_frame_bytes(const bt_edge *model);

/* For such a file. It gives only a status, a label and probabilities, and they clear no series. */
bt_edge_code bt_edge_classify_frame(const bt_edge *model, const void *frame, size_t bytes, bt_edge_result *result,
                                    bt_edge_error *error);

#ifdef __cplusplus
}
#endif

#endif
