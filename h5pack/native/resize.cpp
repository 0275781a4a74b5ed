// Resizing pictures of bytes, with the weights and rounding of Pillow's bilinear filter.

#include "module.hpp"
#include "simd.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <vector>

namespace h5pack {
namespace {

constexpr int BITS = 22, HALF = 1 << (BITS - 1), LANES = 4;
using Pixel = h5pack::Vector<int32_t, 4 * LANES>;

// One axis: `extent` of the source's `length` pixels become `size`, of which `count` from `start` are wanted.
struct Axis {
    Py_ssize_t length;
    double extent;
    Py_ssize_t size, start, count;

    bool is_sound() const {
        return 0 < extent && extent <= length && length < 1 << 28 && 0 <= start && 0 < count && size < 1 << 28 &&
               start <= size && count <= size - start;
    }
};

// Pixel i is the sum of `taps` source pixels from firsts[i] on, times their weights.
struct Weights {
    Py_ssize_t taps;
    std::vector<Py_ssize_t> firsts;
    std::vector<int32_t> values;

    explicit Weights(const Axis& axis) : firsts(axis.count) {
        const double scale = axis.extent / axis.size, reach = std::max(scale, 1.0);
        taps = std::min<Py_ssize_t>(std::ceil(2 * reach), axis.length);
        values.resize(axis.count * taps);
        for (Py_ssize_t i = 0; i < axis.count; ++i) {
            const double centre = (axis.start + i + 0.5) * scale;
            firsts[i] = std::clamp<Py_ssize_t>(centre - reach + 0.5, 0, axis.length - taps);
            auto weight = [&](Py_ssize_t tap) {
                return std::max(0.0, 1 - std::abs((firsts[i] + tap - centre + 0.5) * (1 / reach)));
            };
            double total = 0;
            for (Py_ssize_t tap = 0; tap < taps; ++tap) total += weight(tap);
            for (Py_ssize_t tap = 0; tap < taps; ++tap) values[i * taps + tap] = 0.5 + weight(tap) / total * (1 << BITS);
        }
    }
};

void resize(uint8_t* out, const uint8_t* source, const Axis& down, const Axis& across, Py_ssize_t channels) {
    const Weights rows(down), columns(across);
    const Py_ssize_t width = across.count * channels, taps = columns.taps, left = columns.firsts.front();
    const Py_ssize_t used = (columns.firsts.back() + taps - left) * channels;
    // A pixel is loaded and stored as four lanes, so these have room after their last.
    std::vector<int32_t> line(used + LANES), narrowed(rows.taps * (width + LANES)), sums(width);
    auto narrow = [&](Py_ssize_t y) { return narrowed.data() + y % rows.taps * (width + LANES); };
    for (Py_ssize_t i = 0, y = 0; i < down.count; ++i) {
        for (y = std::max(y, rows.firsts[i]); y < rows.firsts[i] + rows.taps; ++y) {
            std::copy_n(source + (y * across.length + left) * channels, used, line.data());
            int32_t* to = narrow(y);
            for (Py_ssize_t x = 0; x < width / channels; ++x) {
                const int32_t* from = line.data() + (columns.firsts[x] - left) * channels;
                Pixel sum = Pixel{} + HALF, pixel;
                for (Py_ssize_t tap = 0; tap < taps; ++tap) {
                    std::memcpy(&pixel, from + tap * channels, sizeof pixel);
                    sum += pixel * columns.values[x * taps + tap];
                }
                sum >>= BITS;
                std::memcpy(to + x * channels, &sum, sizeof sum);
            }
        }
        int32_t* sum = sums.data();
        std::fill_n(sum, width, HALF);
        for (Py_ssize_t tap = 0; tap < rows.taps; ++tap) {
            const int32_t *from = narrow(rows.firsts[i] + tap), weight = rows.values[i * rows.taps + tap];
            for (Py_ssize_t x = 0; x < width; ++x) sum[x] += std::min(from[x], 255) * weight;
        }
        for (Py_ssize_t x = 0; x < width; ++x) out[i * width + x] = std::min(sum[x] >> BITS, 255);
    }
}

PyObject* py_resize(PyObject*, PyObject* arguments) {
    Buffer out, source;
    Axis y, x;
    Py_ssize_t channels;
    if (!PyArg_ParseTuple(arguments, "w*y*(ndnnn)(ndnnn)n", out.slot(), source.slot(), &y.length, &y.extent, &y.size,
                          &y.start, &y.count, &x.length, &x.extent, &x.size, &x.start, &x.count, &channels)) {
        return nullptr;
    }
    if (!y.is_sound() || !x.is_sound() || channels < 1 || channels > LANES ||
        source.len != y.length * x.length * channels || out.len != y.count * x.count * channels) {
        return refuse("the axes must fit the pictures, which have one to four channels");
    }
    try {
        WithoutGil released;
        vectorised([&](auto) { resize(out.data(), source.data(), y, x, channels); });
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
    Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"resize", py_resize, METH_VARARGS, "Fill a part of a resized picture."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
}  // namespace h5pack
