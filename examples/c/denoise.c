/* Denoises 16 kHz, 16-bit, mono samples from standard input to standard output, with DTLN or GTCRN.
 * The FFTs and the overlap-add are part of the model, so no library is needed.
 *
 *     python examples/denoisers.py --gtcrn gtcrn.onnx -o denoiser.rcr
 *     recurro compile denoiser.rcr --emit object --name denoiser --state next_state=state -o build
 *     cc -O2 -Ibuild examples/c/denoise.c build/denoiser.o -o build/denoise
 *     ffmpeg -i noisy.wav -f s16le -ar 16000 -ac 1 - | build/denoise | ffmpeg -f s16le -ar 16000 -i - clean.wav
 */
#include <stdio.h>

#include "denoiser.h"

/* A sample comes out once every block of 512 that covers it has been added up. */
enum { HOP = DENOISER_SAMPLES_SIZE, DELAY = 512 - HOP };

static _Alignas(DENOISER_ALIGN) char state[DENOISER_STATE_BYTES];
static _Alignas(DENOISER_ALIGN) char scratch[DENOISER_SCRATCH_BYTES];

static int16_t to_integer(float sample) {
    float scaled = sample * 32768.0f + (sample < 0 ? -0.5f : 0.5f);
    return scaled >= INT16_MAX ? INT16_MAX : scaled > INT16_MIN ? (int16_t)scaled : INT16_MIN;
}

int main(void) {
    int16_t samples[HOP];
    float frame[HOP];
    size_t early = DELAY, owed = 0;

    denoiser_reset(state);
    for (;;) { /* After the input's end, silence flushes the samples that are still owed. */
        size_t count = fread(samples, sizeof *samples, HOP, stdin), ready = 0;
        if ((owed += count) == 0) break;
        for (size_t n = 0; n < HOP; n++) frame[n] = n < count ? samples[n] / 32768.0f : 0;
        if (denoiser_step(state, scratch, frame, frame) != 0) return 1;

        for (size_t n = 0; n < HOP && ready < owed; n++) {
            if (early > 0) early--;
            else samples[ready++] = to_integer(frame[n]);
        }
        owed -= ready;
        if (fwrite(samples, sizeof *samples, ready, stdout) != ready || fflush(stdout) != 0) return 1;
    }
    return ferror(stdin) != 0;
}
