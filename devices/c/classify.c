/* Classify raw files with the library, and print a line for each. A research aid, not a medical device.
 *
 *     classify MODEL.onnx FILE.raw...
 *
 * docs/c-library.md describes the files and the lines.
 */
#include <stdio.h>
#include <stdlib.h>

#include "bt_edge.h"

static int fail(const char *what, const char *why) {
    fprintf(stderr, "classify: %s: %s\n", what, why);
    return 2;
}

static int read_numbers(FILE *file, double *numbers, size_t count) {
    while (count && fscanf(file, "%lf", numbers++) == 1) count--;
    return count == 0;
}

/* A line of text with the type, the matrix and the geometry. The caller frees the positions. */
static int read_header(FILE *file, bt_edge_series *series, double **positions_mm) {
    int type;
    if (fscanf(file, "%1d %5zu %5zu %5zu", &type, &series->columns, &series->rows, &series->slices) != 4) return 0;
    series->type = (bt_edge_type)type;
    series->positions_mm = *positions_mm = calloc(series->slices, 3 * sizeof(double));
    return *positions_mm && read_numbers(file, series->orientation, 6) &&
           read_numbers(file, series->pixel_spacing_mm, 2) &&
           read_numbers(file, *positions_mm, 3 * series->slices) && fgetc(file) == '\n';
}

/* In firmware, these are the scanner's own buffer. */
static void *read_pixels(FILE *file, size_t *bytes) {
    const long start = ftell(file), end = fseek(file, 0, SEEK_END) ? -1 : ftell(file);
    void *pixels = start < 0 || end < start || fseek(file, start, SEEK_SET) ? NULL : malloc((size_t)(end - start) + 1);
    if (pixels) *bytes = fread(pixels, 1, (size_t)(end - start), file);
    return pixels;
}

static void print_result(const bt_edge *model, const bt_edge_result *result) {
    const bt_edge_lesion *lesion = &result->lesion;
    fputs(bt_edge_status_name(result->status), stdout);
    if (result->label) printf("\t%s", result->label);
    for (size_t i = 0; result->label && i < bt_edge_class_count(model); i++) printf("\t%.6f", result->probabilities[i]);
    if (result->sequence) printf("\tsequence=%s", result->sequence);
    for (uint32_t bit = 1; bt_edge_reason_name(bit); bit <<= 1) {
        if (result->reasons & bit) printf("\treason=%s", bt_edge_reason_name(bit));
    }
    if (result->lesion_count) {
        printf("\tlesions=%d\tprobability=%.4f\tvolume_ml=%.3f\tdiameter_mm=%.1f\tcentre_mm=%.1f,%.1f,%.1f\tslice=%d",
               (int)result->lesion_count, lesion->probability, lesion->volume_ml, lesion->diameter_mm,
               lesion->centre_mm[0], lesion->centre_mm[1], lesion->centre_mm[2], (int)lesion->slice);
    }
    putchar('\n');
}

static int classify(const bt_edge *model, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return fail(path, "can't be opened");
    const int takes_frames = bt_edge_frame_bytes(model) > 0;
    bt_edge_series series = {0};
    double *positions_mm = NULL;
    void *pixels = NULL;
    if (takes_frames || read_header(file, &series, &positions_mm)) pixels = read_pixels(file, &series.voxel_bytes);
    fclose(file);
    series.voxels = pixels;

    bt_edge_result result;
    bt_edge_error error = {"can't be read; expected a plain file, which for a series starts with its geometry"};
    bt_edge_code code = BT_EDGE_BAD_ARGUMENT;
    if (pixels && takes_frames) code = bt_edge_classify_frame(model, pixels, series.voxel_bytes, &result, &error);
    if (pixels && !takes_frames) code = bt_edge_classify(model, &series, &result, &error);
    free(pixels);
    free(positions_mm);
    if (code != BT_EDGE_SUCCESS) return fail(path, error.message);
    print_result(model, &result);
    return fflush(stdout) ? fail("the output", "can't be written") : 0;
}

int main(int argc, char **argv) {
    bt_edge *model;
    bt_edge_error error;
    int status = 0;
    if (argc < 2) return fail("usage", "classify MODEL.onnx [FILE.raw...]");
    if (bt_edge_open(argv[1], 1, &model, &error) != BT_EDGE_SUCCESS) return fail(argv[1], error.message);
    fputs("classify: the self-test passed\n", stderr);
    for (int i = 2; i < argc && status == 0; i++) status = classify(model, argv[i]);
    bt_edge_close(model);
    return status;
}
