// Copies scattered table rows into one buffer. A GPU stream waits for it, so it calls neither CUDA nor Python.
//
// The buffer fills part by part, so that the GPU can fetch one part while the next ones are gathered.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
  CACHE_LINE = 64,
  PREFETCH_ROWS = 8,      // rows whose cache misses overlap
  RUN = 64,               // rows that a thread takes at a time
  ROWS_PER_THREAD = 2048, // fewer do not repay waking a thread, unless they come from the disk
  PART_ROWS = 16384,
  MAX_THREADS = 12,      // each waits for address translation, so the time falls in proportion
  MAX_COLD_RUNS = 64,    // for which reads from the disk make us expect more
  BLOCKS_PER_PAGE = 8,    // as getrusage counts them
};

_Static_assert(PART_ROWS % RUN == 0, "a run lies in one part");
_Static_assert(PART_ROWS >= ROWS_PER_THREAD, "the parts after the first are left to workers");
const int64_t part_rows = PART_ROWS;

typedef struct {
  const uint8_t* first;
  int64_t pitch, width;
} Field;

typedef struct {
  const uint8_t* start;
  int64_t width;
} Piece;

// A table's workers. They outlive its lookups, and whichever are awake share the work.
typedef struct {
  _Atomic uint64_t cursor;    // the lookup's rows << 32 | the first not taken; in one word, they belong together
  _Atomic int64_t cold_runs;  // how many of the next runs request their pages first
  _Atomic bool stopping;
  sem_t calls;
  int size;
  pthread_t threads[MAX_THREADS];
} ThreadPool;

typedef struct {
  const Field* fields;  // [members, fields_per_row]; id r is row r / members of member r % members
  int64_t members, fields_per_row, row_bytes;
  const int64_t* ids;
  uint8_t* out;              // a row is its fields side by side
  _Atomic int32_t* missing;  // for each part of `out`, the rows that it still lacks
  ThreadPool* pool;
  _Atomic int64_t failed;  // some row could not be read, and holds anything
} Table;

typedef struct {
  Table* table;
  int64_t count;
} Job;

static int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

static Piece locate(const Table* table, int64_t row, int64_t index) {
  const int64_t id = table->ids[row];
  const Field* field = table->fields + id % table->members * table->fields_per_row + index;
  return (Piece){field->first + id / table->members * field->pitch, field->width};
}

// The pages that this thread has read from the disk. Some file systems count no blocks, and show only its faults.
static int64_t pages_read(void) {
  struct rusage usage;
  return getrusage(RUSAGE_THREAD, &usage) ? 0 : max(usage.ru_majflt, usage.ru_inblock / BLOCKS_PER_PAGE);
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

static __attribute__((noinline)) void copy_rows(const Table* table, int64_t begin, int64_t end) {
  uint8_t* out = table->out + begin * table->row_bytes;
  for (int64_t ahead = begin; ahead < end + PREFETCH_ROWS; ahead++) {
    for (int64_t field = 0; field < table->fields_per_row; field++) {
      if (ahead < end) {
        const Piece next = locate(table, ahead, field);
        for (int64_t byte = 0; byte < next.width; byte += CACHE_LINE) __builtin_prefetch(next.start + byte);
      }
      if (ahead - PREFETCH_ROWS >= begin) {
        const Piece due = locate(table, ahead - PREFETCH_ROWS, field);
        out = mempcpy(out, due.start, due.width);
      }
    }
  }
}

// Reading a mapped file that has shrunk, or whose disk fails, raises SIGBUS. A thread that is copying rows jumps back
// out, and any other SIGBUS goes to the previous handler.
static pthread_key_t recovery_point;
static struct sigaction previous_action;

static void on_bus_error(int signal) {
  sigjmp_buf* point = pthread_getspecific(recovery_point);
  if (point) siglongjmp(*point, 1);
  sigaction(signal, &previous_action, NULL);
  raise(signal);
}

static __attribute__((constructor)) void catch_bus_errors(void) {
  pthread_key_create(&recovery_point, NULL);
  // With SA_NODEFER the signal mask needs no restoring, which would take a system call for each run.
  sigaction(SIGBUS, &(struct sigaction){.sa_handler = on_bus_error, .sa_flags = SA_NODEFER}, &previous_action);
}

static bool try_copy_rows(const Table* table, int64_t begin, int64_t end) {
  sigjmp_buf point;
  if (sigsetjmp(point, 0)) {
    pthread_setspecific(recovery_point, NULL);
    return false;
  }
  pthread_setspecific(recovery_point, &point);
  copy_rows(table, begin, end);
  pthread_setspecific(recovery_point, NULL);
  return true;
}

// `read` follows the thread's pages_read(). Returns whether there was a run left.
static bool take_run(Table* table, int64_t* read) {
  ThreadPool* pool = table->pool;
  const uint64_t cursor = atomic_fetch_add(&pool->cursor, RUN);
  const int64_t begin = (uint32_t)cursor, end = min(begin + RUN, cursor >> 32), before = *read;
  if (begin >= end) return false;
  if (pool->cold_runs > 0) request_pages(table, begin, end);
  if (!try_copy_rows(table, begin, end)) table->failed = true;
  table->missing[begin / PART_ROWS] -= end - begin;
  *read = pages_read();
  // Requesting a run's pages costs about as much as one fault, so it pays only if runs miss more than one each.
  const int64_t cold_runs = pool->cold_runs, next = min(max(cold_runs + *read - before - 1, 0), MAX_COLD_RUNS);
  if (next != cold_runs) pool->cold_runs = next;
  return true;
}

// Returns once the first part is complete. The next lookup must wait until no part lacks a row.
void gather_rows(const Job* job) {
  Table* table = job->table;
  ThreadPool* pool = table->pool;
  for (int64_t row = 0; row < job->count; row += PART_ROWS)
    table->missing[row / PART_ROWS] = min(job->count - row, PART_ROWS);
  pool->cursor = (uint64_t)job->count << 32;
  const int64_t workers = min((job->count - 1) / (pool->cold_runs > 0 ? RUN : ROWS_PER_THREAD), pool->size);
  for (int64_t i = 0; i < workers; i++) sem_post(&pool->calls);
  for (int64_t read = pages_read(); table->missing[0] && take_run(table, &read);) continue;
  while (table->missing[0]) sched_yield();
}

void gather_first(Table* table, int32_t count) { gather_rows(&(Job){table, count}); }

static void* work(void* shared) {
  Table* table = shared;
  while (!table->pool->stopping) {
    sem_wait(&table->pool->calls);
    for (int64_t read = pages_read(); take_run(table, &read);) continue;
  }
  return NULL;
}

void stop_pool(Table* table) {
  ThreadPool* pool = table->pool;
  pool->stopping = true;
  for (int i = 0; i < pool->size; i++) sem_post(&pool->calls);
  for (int i = 0; i < pool->size; i++) pthread_join(pool->threads[i], NULL);
  sem_destroy(&pool->calls);
  free(pool);
}

// Returns an errno, or 0 if at least one thread runs.
int start_pool(Table* table, int size) {
  ThreadPool* pool = table->pool = calloc(1, sizeof(ThreadPool));
  if (!pool) return ENOMEM;
  sem_init(&pool->calls, 0, 0);
  int error = 0;
  while (pool->size < min(max(size, 1), MAX_THREADS)) {
    if ((error = pthread_create(&pool->threads[pool->size], NULL, work, table))) break;
    pool->size++;
  }
  if (pool->size) return 0;
  stop_pool(table);
  return error;
}
