// The instructions of AMX that recurro uses, as Intel's manual describes them, for registers of full size.
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

constexpr int SIDE = 16, LINE = 64, REGISTERS = 8;
struct Square {
    uint8_t bytes[SIDE][LINE];
};
thread_local Square registers[REGISTERS];
thread_local bool is_open;
std::atomic<long> faults, products, opened;

// The processor raises an exception where this counts a fault.
Square& named(uint8_t number) {
    faults += !is_open || number >= REGISTERS;
    return registers[number % REGISTERS];
}

template <class T> T element(const Square& square, int row, int column) {
    T value;
    std::memcpy(&value, square.bytes[row] + column * sizeof(T), sizeof(T));
    return value;
}

float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

float widened(uint16_t half) {
    uint32_t bits = uint32_t(half) << 16;
    float x;
    std::memcpy(&x, &bits, 4);
    return flushed(x);
}

template <class Sum, class Add> void each_sum(uint8_t sums, uint8_t left, uint8_t right, Add add) {
    faults += sums == left || sums == right || left == right;
    products++;
    Square& totals = named(sums);
    for (int m = 0; m < SIDE; m++)
        for (int n = 0; n < SIDE; n++) {
            Sum total = add(element<Sum>(totals, m, n), m, n);
            std::memcpy(totals.bytes[m] + 4 * n, &total, 4);
        }
}

template <class Operand> void multiply_bytes(uint8_t sums, uint8_t left, uint8_t right) {
    const Square &a = named(left), &b = named(right);
    each_sum<uint32_t>(sums, left, right, [&](uint32_t total, int m, int n) {
        for (int k = 0; k < LINE; k++) total += element<Operand>(a, m, k) * element<int8_t>(b, k / 4, 4 * n + k % 4);
        return total;
    });
}

}  // namespace

extern "C" {

void ldtilecfg(const uint8_t* record) {
    uint8_t expected[LINE] = {1};
    for (int n = 0; n < REGISTERS; n++) expected[16 + 2 * n] = LINE, expected[48 + n] = SIDE;
    faults += std::memcmp(record, expected, LINE) != 0;
    std::memset(registers, 0, sizeof registers);
    opened += !is_open;
    is_open = true;
}

void tilerelease() {
    opened -= is_open;
    is_open = false;
}

void tilezero(uint8_t number) { named(number) = {}; }

void tileloadd64(uint8_t number, const uint8_t* start, int64_t pitch) {
    Square& square = named(number);
    for (int row = 0; row < SIDE; row++) std::memcpy(square.bytes[row], start + row * pitch, LINE);
}

void tileloaddt164(uint8_t number, const uint8_t* start, int64_t pitch) { tileloadd64(number, start, pitch); }

void tilestored64(uint8_t number, uint8_t* start, int64_t pitch) {
    const Square& square = named(number);
    for (int row = 0; row < SIDE; row++) std::memcpy(start + row * pitch, square.bytes[row], LINE);
}

// The even and the odd products are summed apart, from zero. The two are added, and then added to the total.
void tdpbf16ps(uint8_t sums, uint8_t left, uint8_t right) {
    const Square &a = named(left), &b = named(right);
    float rows[SIDE][2 * SIDE], lines[SIDE][2 * SIDE], parts[SIDE][2 * SIDE] = {};
    for (int m = 0; m < SIDE; m++)
        for (int n = 0; n < 2 * SIDE; n++)
            rows[m][n] = widened(element<uint16_t>(a, m, n)), lines[m][n] = widened(element<uint16_t>(b, m, n));
    for (int m = 0; m < SIDE; m++)
        for (int k = 0; k < SIDE; k++)
            for (int n = 0; n < 2 * SIDE; n += 2)
                for (int half = 0; half < 2; half++) {
                    float& part = parts[m][n + half];
                    part = flushed(std::fma(rows[m][2 * k + half], lines[k][n + half], part));
                }
    each_sum<float>(sums, left, right, [&](float total, int m, int n) {
        return flushed(flushed(total) + flushed(parts[m][2 * n] + parts[m][2 * n + 1]));
    });
}

void tdpbusd(uint8_t sums, uint8_t left, uint8_t right) { multiply_bytes<uint8_t>(sums, left, right); }
void tdpbssd(uint8_t sums, uint8_t left, uint8_t right) { multiply_bytes<int8_t>(sums, left, right); }

// Faults, and threads that have not released their registers, since the last call.
long take_faults() { return faults.exchange(0) + opened; }
long products_done() { return products; }
}
