/* Calls a library for the tests, in a process that an emulator may run. The two sides share one arena, at
 * the same address. A request is a function's name and its arguments; the answer is its integer result. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

typedef int64_t I;
/* Integers and floats travel in separate registers, so one prototype fits every function. */
typedef I function(float, float, float, float, I, I, I, I, I, I, I, I, I, I, I, I);

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW), *address = (void *)strtoull(arguments[3], NULL, 10);
    size_t size = strtoull(arguments[4], NULL, 10);
    if (!library) return fputs(dlerror(), stderr), 1;
    if (mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[2], O_RDWR), 0) != address) return 1;
    struct {
        char name[64];
        float f[4];
        I i[12];
    } r;
    while (fread(&r, sizeof r, 1, stdin)) {
        function *call = (function *)dlsym(library, r.name);
        if (!call) return fputs(dlerror(), stderr), 1;
        I result = call(r.f[0], r.f[1], r.f[2], r.f[3], r.i[0], r.i[1], r.i[2], r.i[3], r.i[4], r.i[5], r.i[6],
                        r.i[7], r.i[8], r.i[9], r.i[10], r.i[11]);
        fwrite(&result, sizeof result, 1, stdout);
        fflush(stdout);
    }
}
