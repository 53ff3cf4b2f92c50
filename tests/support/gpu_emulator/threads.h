// What an emulated kernel sees of the threads that run it.
#pragma once

struct Index { unsigned x; };
struct Barrier { unsigned waiting, phase; };
struct Warp { Barrier barrier; unsigned values[2][32][6]; };
struct Block { char* shared; Barrier barriers[16]; bool votes[16]; };

struct Thread {
  Index index, block_index, block_size, grid_size;
  Warp* warp;
  Block *block, *cluster;  // `cluster` is its first block.
  unsigned cluster_size, turn;
};

extern "C" {
Thread* this_thread();
void yield();
void arrive_and_wait(Barrier* barrier, unsigned threads);
void meet_all();
}
