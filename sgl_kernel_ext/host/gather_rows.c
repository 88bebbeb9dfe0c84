// Copies scattered table rows into one buffer. A GPU stream waits for it, so it calls neither CUDA nor Python.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum {
  CACHE_LINE = 64,
  LOOK_AHEAD = 8,         // rows whose cache misses overlap
  RUN = 64,               // rows that a thread takes at a time
  ROWS_PER_THREAD = 2048, // fewer do not repay starting a thread, unless they come from the disk
  MOST_THREADS = 16,
  MOST_COLD_RUNS = 64,    // for which reads from the disk make us expect more
  BLOCKS_PER_PAGE = 8,    // as getrusage counts them
  SPIN_US = 50000,        // longer than a decode step
  LONGEST_NAP_US = 1000,
};

typedef struct {
  const uint8_t* first;
  int64_t pitch, width;
} Field;

typedef struct {
  const uint8_t* start;
  int64_t width;
} Piece;

typedef struct {
  const Field* fields;  // [members, fields_per_row]; id r is row r / members of member r % members
  int64_t members, fields_per_row, row_bytes;
  const int64_t* ids;
  uint8_t* out;  // a row is its fields side by side
  int64_t threads;
  _Atomic int64_t cold_runs;  // how many of the next runs request their pages first
} Table;

typedef struct {
  Table* table;
  int64_t count;
} Job;

typedef struct {
  Job job;
  _Atomic int64_t taken;
} Progress;

typedef struct {
  Table* table;
  _Atomic int32_t* flag;  // the GPU writes how many ids are ready, and waits for 0
  _Atomic int64_t stopping;
  pthread_t thread;
} Watch;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

static Piece locate(const Table* table, int64_t row, int64_t index) {
  const int64_t id = table->ids[row];
  const Field* field = table->fields + id % table->members * table->fields_per_row + index;
  return (Piece){field->first + id / table->members * field->pitch, field->width};
}

// The pages that this thread has read from the disk. Some file systems count no blocks, and show only its faults.
static int64_t pages_read(void) {
  struct rusage usage;
  return getrusage(RUSAGE_THREAD, &usage) ? 0 : most(usage.ru_majflt, usage.ru_inblock / BLOCKS_PER_PAGE);
}

// Page faults would wait for the disk one at a time. This queues a whole run, at the price of a system call a field.
static void request_pages(const Table* table, int64_t begin, int64_t end) {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  for (int64_t row = begin; row < end; row++) {
    for (int64_t field = 0; field < table->fields_per_row; field++) {
      const Piece piece = locate(table, row, field);
      const uintptr_t start = (uintptr_t)piece.start;
      madvise((void*)(start - start % page), start % page + piece.width, MADV_WILLNEED);
    }
  }
}

static void copy_rows(const Table* table, int64_t begin, int64_t end) {
  uint8_t* out = table->out + begin * table->row_bytes;
  for (int64_t ahead = begin; ahead < end + LOOK_AHEAD; ahead++) {
    for (int64_t field = 0; field < table->fields_per_row; field++) {
      if (ahead < end) {
        const Piece next = locate(table, ahead, field);
        for (int64_t byte = 0; byte < next.width; byte += CACHE_LINE) __builtin_prefetch(next.start + byte);
      }
      if (ahead - LOOK_AHEAD >= begin) {
        const Piece due = locate(table, ahead - LOOK_AHEAD, field);
        out = mempcpy(out, due.start, due.width);
      }
    }
  }
}

static void* take_runs(void* shared) {
  Progress* progress = shared;
  Table* table = progress->job.table;
  int64_t read = pages_read();
  for (int64_t begin; (begin = atomic_fetch_add(&progress->taken, RUN)) < progress->job.count;) {
    const int64_t end = least(begin + RUN, progress->job.count), before = read;
    if (table->cold_runs > 0) request_pages(table, begin, end);
    copy_rows(table, begin, end);
    read = pages_read();
    // Requesting a run's pages costs about as much as one fault, so it pays only if runs miss more than one each.
    const int64_t cold_runs = table->cold_runs, next = least(most(cold_runs + read - before - 1, 0), MOST_COLD_RUNS);
    if (next != cold_runs) table->cold_runs = next;
  }
  return NULL;
}

void gather_rows(const Job* job) {
  Progress progress = {*job, 0};
  const int64_t worthwhile = job->count / (job->table->cold_runs > 0 ? RUN : ROWS_PER_THREAD);
  const int64_t threads = least(least(job->table->threads, MOST_THREADS), worthwhile);
  pthread_t helpers[MOST_THREADS];
  int started = 0;
  while (started + 1 < threads && pthread_create(&helpers[started], NULL, take_runs, &progress) == 0) started++;
  take_runs(&progress);
  while (started > 0) pthread_join(helpers[--started], NULL);
}

static int64_t now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void* keep_watch(void* shared) {
  Watch* watch = shared;
  for (int64_t served = now_us(); !watch->stopping;) {
    const Job job = {watch->table, *watch->flag};
    const int64_t idle = now_us() - served;
    if (job.count) {
      gather_rows(&job);
      *watch->flag = 0;
      served = now_us();
    } else if (idle < SPIN_US) {
      sched_yield();
    } else {
      usleep(least(idle / 1000, LONGEST_NAP_US));
    }
  }
  return NULL;
}

int start_watch(Watch* watch) { return pthread_create(&watch->thread, NULL, keep_watch, watch); }

void stop_watch(Watch* watch) {
  watch->stopping = 1;
  pthread_join(watch->thread, NULL);
}
