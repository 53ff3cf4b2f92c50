/* Prints where there is speech in 16 kHz, 16-bit, mono samples on standard input, by Silero VAD.
 *
 *     recurro compile silero_vad.onnx --emit object --name vad --state stateN=state \
 *         --shape input=1,576 --value sr=16000 -o build
 *     cc -O2 -Ibuild examples/c/find_speech.c build/vad.o -o build/find_speech
 *     ffmpeg -i talk.wav -f s16le -ar 16000 -ac 1 - | build/find_speech
 */
#include <stdio.h>
#include <string.h>

#include "vad.h"

/* The model looks at the end of the last frame as well as at the new one. */
enum { RATE = 16000, CONTEXT = 64, FRAME = VAD_INPUT_SIZE - CONTEXT };
/* Speech starts above the first probability, and lasts until it falls below the second. */
static const float STARTS = 0.5f, STOPS = 0.35f;

static _Alignas(VAD_ALIGN) char state[VAD_STATE_BYTES];
static _Alignas(VAD_ALIGN) char scratch[VAD_SCRATCH_BYTES];

static void print_speech(long start, long stop) {
    printf("speech from %.3f s to %.3f s\n", (double)start * FRAME / RATE, (double)stop * FRAME / RATE);
}

int main(void) {
    int16_t samples[FRAME];
    float window[VAD_INPUT_SIZE] = {0}, probability;
    long frame = 0, start = -1;

    vad_reset(state);
    for (; fread(samples, sizeof *samples, FRAME, stdin) == FRAME; frame++) {
        memmove(window, window + FRAME, CONTEXT * sizeof *window);
        for (int n = 0; n < FRAME; n++) window[CONTEXT + n] = samples[n] / 32768.0f;
        if (vad_step(state, scratch, window, &probability) != 0) return 1;

        if (start < 0 && probability >= STARTS) {
            start = frame;
        } else if (start >= 0 && probability < STOPS) {
            print_speech(start, frame);
            start = -1;
        }
    }
    if (start >= 0) print_speech(start, frame);
    return ferror(stdin) != 0;
}
