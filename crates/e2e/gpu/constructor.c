// A program whose first call to the driver comes while another thread is loading a library, whose
// constructor calls the driver too. With -DLIBRARY it is that library. A cap that took its own lock
// before the loader's would hang here.
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <unistd.h>

#ifdef LIBRARY
extern _Atomic int is_in_constructor;
int cuDeviceTotalMem_v2(uint64_t *bytes, int device);

__attribute__((constructor)) static void construct(void) {
    is_in_constructor = 1;
    usleep(100000);
    cuDeviceTotalMem_v2(&(uint64_t){0}, 0);
}
#else
_Atomic int is_in_constructor;

static void *load(void *name) { return dlopen(name, RTLD_NOW); }

int main(void) {
    int (*get_proc_address)() = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress"), (*retain)();
    void *context;
    pthread_t loader;
    get_proc_address("cuDevicePrimaryCtxRetain", &retain, 13000, (uint64_t)0);
    alarm(30);
    pthread_create(&loader, 0, load, "libconstructor.so");
    while (!is_in_constructor) usleep(1000);
    return retain(&context, 0) || pthread_join(loader, 0);
}
#endif
