/* What the 64 threads of a pool do once their own items are gone. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "thread_pool.h"

enum { THREADS = 64, ITEMS = 640, LOOPS = 50 };

static rowloom_thread_pool *pool;
static _Atomic int busy, done[ITEMS];

static void new_pool(void) {
    size_t size = rowloom_pool_bytes(THREADS);
    pool = memset(aligned_alloc(64, size), 0, size);
    rowloom_pool_set(pool, THREADS, NULL, 0);
}

/* Each thread holds one item until all do. One then keeps the loop open while the others look for more. */
static void *hold_one_item(void *ith) {
    worker self = {pool, (intptr_t)ith, THREADS};
    int64_t item;
    for (parallel_for_begin(&self, THREADS); parallel_for_next(&self, &item);) {
        for (busy++; busy < THREADS;) sched_yield();
        if (item == 0) usleep(100000);
    }
    return NULL;
}

static void *count_items(void *ith) {
    worker self = {pool, (intptr_t)ith, THREADS};
    int64_t item;
    for (int loop = 0; loop < LOOPS; loop++)
        for (parallel_for_begin(&self, ITEMS); parallel_for_next(&self, &item);)
            if (done[item]++ != loop) abort();
    return NULL;
}

static void run_on_every(int step, void *(*job)(void *)) {
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i += step) pthread_create(&threads[i], NULL, job, (void *)i);
    for (int i = 0; i < THREADS; i += step) pthread_join(threads[i], NULL);
}

int main(void) {
    static rowloom_pool_counts counts;
    new_pool();
    rowloom_pool_count(pool, &counts);
    run_on_every(1, hold_one_item);
    printf("all busy: %d visits\n", (int)counts.visits);

    new_pool();
    run_on_every(2, count_items);
    int complete = 0;
    for (int item = 0; item < ITEMS; item++) complete += done[item] == LOOPS;
    printf("half absent: %d items, each done once\n", complete);
}
