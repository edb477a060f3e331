/* Preloaded before and after the adapter, this gives the host's iqk_mul_mat_4d a further argument at the front. */
#define _GNU_SOURCE
#include <dlfcn.h>

#define EACH(type) \
    type a, type b, type c, type d, type e, type f, type g, type h, type i, type j, type k, type l, \
    type m, type n, type o, type p, type q, type r, type s, type t, type u, type v, type w

enum { ADDED = -12345 };

_Bool iqk_mul_mat_4d(long first, EACH(long)) {
    void *library = dlopen(first == ADDED ? "libggml.so" : "librowloom-ik.so", RTLD_LAZY | RTLD_NOLOAD);
    _Bool (*next)() = dlsym(library, "iqk_mul_mat_4d");
    volatile _Bool done = first == ADDED ? next(EACH()) : next((long)ADDED, first, EACH());
    return done;
}
