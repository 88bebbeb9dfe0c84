// A thread that does what a GPU stream asks for through a flag. The driver takes 0.25 ms to call the host itself.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

enum {
  SPIN_US = 50000,  // longer than a decode step
  MAX_SLEEP_US = 1000,
};

typedef struct {
  void (*serve)(void* subject, int32_t request);
  void* subject;
  _Atomic int32_t* flag;  // the GPU writes a request, and waits for 0
  _Atomic int64_t stopping;
  pthread_t thread;
} Poller;

static int64_t now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void* poll_flag(void* shared) {
  Poller* poller = shared;
  for (int64_t served = now_us(); !poller->stopping;) {
    const int32_t request = *poller->flag;
    const int64_t idle = now_us() - served;
    if (request) {
      poller->serve(poller->subject, request);
      *poller->flag = 0;
      served = now_us();
    } else if (idle < SPIN_US) {
      sched_yield();
    } else {
      usleep(idle / 1000 < MAX_SLEEP_US ? idle / 1000 : MAX_SLEEP_US);
    }
  }
  return NULL;
}

int start_poller(Poller* poller) { return pthread_create(&poller->thread, NULL, poll_flag, poller); }

void stop_poller(Poller* poller) {
  poller->stopping = 1;
  pthread_join(poller->thread, NULL);
}
