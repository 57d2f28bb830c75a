// Uses the installed library as a C++ program would: embedder SERIES.onnx FRAME.onnx
#include <bt_edge.h>
#include <malloc.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <iterator>
#include <string>
#include <vector>

#define CHECK(holds) ((holds) ? (void)0 : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #holds), std::exit(1)))

// Discs with a bright spot in the middle, which the toy model calls a tumour.
struct Scan {
    std::vector<uint16_t> voxels;
    std::vector<double> positions_mm;
    bt_edge_series series{};

    Scan(size_t side, size_t slices) {
        for (size_t slice = 0; slice < slices; slice++) {
            positions_mm.insert(positions_mm.end(), {-100, -100, 6.0 * slice});
            for (size_t at = 0; at < side * side; at++) {
                const double radius = std::hypot((at % side + 0.5) / side - 0.5, (at / side + 0.5) / side - 0.5);
                voxels.push_back(radius < 0.08 ? 1000 : radius < 0.4 ? 500 : 0);
            }
        }
        const double pixel_mm = 200.0 / side;
        series = {voxels.data(), voxels.size() * 2, BT_EDGE_UINT16, side, side, slices, {1, 0, 0, 0, 1, 0},
                  {pixel_mm, pixel_mm}, positions_mm.data(), 0};
    }
};

static bt_edge_result classified(const bt_edge *model, const bt_edge_series &series) {
    bt_edge_result result;
    CHECK(bt_edge_classify(model, &series, &result, nullptr) == BT_EDGE_SUCCESS);
    return result;
}

static void check_answer(const bt_edge *model) {
    Scan scan(64, 3);
    const bt_edge_result result = classified(model, scan.series);
    CHECK(result.status == BT_EDGE_STATUS_OK && result.reasons == 0 && result.tumour_probability > 0.9);
    CHECK(std::string(result.label) == "meningioma" && std::string(result.sequence) == "flair");
    CHECK(result.lesion_count == 1 && std::fabs(result.lesion.centre_mm[2] - 6) < 0.1);
    CHECK(bt_edge_class_count(model) == 4 && std::string(bt_edge_class_name(model, 3)) == "pituitary");
    CHECK(!bt_edge_class_name(model, 4) && !bt_edge_reason_name(3) && bt_edge_frame_bytes(model) == 0);

    scan.series.is_incomplete = 2;
    const bt_edge_result doubted = classified(model, scan.series);
    CHECK(doubted.status == BT_EDGE_STATUS_UNCERTAIN && doubted.reasons == BT_EDGE_REASON_INCOMPLETE);
}

static void check_refusal(const bt_edge *model, bt_edge_code code, const char *said,
                          const std::function<void(bt_edge_series &)> &spoil) {
    Scan scan(32, 2);
    bt_edge_result result{};
    bt_edge_error error;
    spoil(scan.series);
    CHECK(bt_edge_classify(model, &scan.series, &result, &error) == code && std::strstr(error.message, said));
    CHECK(result.status == BT_EDGE_STATUS_ERROR && !result.label && std::isnan(result.tumour_probability));
}

static void check_refusals(const bt_edge *model, const bt_edge *for_frames) {
    const bt_edge_code bad = BT_EDGE_BAD_ARGUMENT;
    check_refusal(model, bad, "expected 6144", [](auto &one) { one.slices = 3; });
    check_refusal(model, bad, "expected 1 to", [](auto &one) { one.rows = SIZE_MAX; });
    check_refusal(model, bad, "expected 1 to", [](auto &one) { one = {}; });
    check_refusal(model, bad, "bt_edge_type", [](auto &one) { one.type = {}; });
    check_refusal(model, bad, "NULL", [](auto &one) { one.voxels = nullptr; });
    check_refusal(model, bad, "NULL", [](auto &one) { one.positions_mm = nullptr; });
    check_refusal(model, bad, "misaligned", [](auto &one) { one.voxels = static_cast<const char *>(one.voxels) + 1; });
    check_refusal(model, BT_EDGE_BAD_GEOMETRY, "spans no plane", [](auto &one) { one.orientation[0] = 0; });
    check_refusal(nullptr, bad, "NULL", [](auto &) {});
    check_refusal(for_frames, bad, "without --matrix", [](auto &) {});

    bt_edge_result result;
    CHECK(bt_edge_classify_frame(model, "", 1, &result, nullptr) == bad);
    CHECK(bt_edge_classify(model, nullptr, nullptr, nullptr) == bad);
}

static void check_threads(const bt_edge *model) {
    const auto volume_ml = [model](size_t slices) {
        return classified(model, Scan(48, slices).series).lesion.volume_ml;
    };
    std::vector<std::future<float>> found;
    for (size_t slices = 2; slices < 6; slices++) found.push_back(std::async(std::launch::async, volume_ml, slices));
    for (size_t slices = 2; slices < 6; slices++) CHECK(found[slices - 2].get() == volume_ml(slices));
}

// The sanitizers have an allocator of their own, and find leaks themselves.
static void check_nothing_is_kept(const bt_edge *model) {
#ifndef __SANITIZE_ADDRESS__
    const auto bytes_after = [model](size_t first_side, size_t count) {
        for (size_t i = 0; i < count; i++) classified(model, Scan(first_side + i, 1 + i % 3).series);
        return mallinfo2().uordblks + mallinfo2().hblkhd;
    };
    const size_t before = bytes_after(32, 12);
    CHECK(bytes_after(44, 100) < before + 65536);
#endif
    (void)model;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    std::ifstream file(argv[1], std::ios::binary);
    std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
    bt_edge *model, *for_frames;
    CHECK(bt_edge_open(argv[2], 1, &for_frames, nullptr) == BT_EDGE_SUCCESS);
    model = for_frames;
    CHECK(bt_edge_open(argv[1], 0, &model, nullptr) == BT_EDGE_BAD_ARGUMENT && !model);
    CHECK(bt_edge_open(nullptr, 1, &model, nullptr) == BT_EDGE_BAD_ARGUMENT);
    CHECK(bt_edge_open_memory(bytes.data(), bytes.size() / 2, 1, &model, nullptr) == BT_EDGE_BAD_FILE);
    CHECK(bt_edge_open_memory(bytes.data(), bytes.size(), 1, &model, nullptr) == BT_EDGE_SUCCESS);
    std::vector<char>().swap(bytes);

    check_refusals(model, for_frames);
    bt_edge_close(for_frames);
    check_answer(model);
    CHECK(std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}) == 1);
    CHECK(std::string(std::getenv("ORT_DISABLE_TELEMETRY")) == "1");
    check_nothing_is_kept(model);
    check_threads(model);
    bt_edge_close(model);
    bt_edge_close(nullptr);
}
