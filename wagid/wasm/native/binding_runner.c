// Python's Runner, which tells the event loop what has happened, and Module, which is code loaded into it.
#include "binding.h"

#include <stdio.h>
#include <structmember.h>
#include <sys/mman.h>

enum { MIN_POOL = 16 };  // With fewer instances than this, as for a command, a pool is not worth its set-up.

static size_t ledger_size(const RunnerObject *self) {
    return self->ledger_rows * (1 + self->runner->budget.cells) * sizeof *self->ledger;
}

static PyObject *runner_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    long long budget;
    int threads, ledger_fd, rows, cells, own, tab;
    if (!PyArg_ParseTuple(args, "Liiiiii", &budget, &threads, &ledger_fd, &rows, &cells, &own, &tab)) return NULL;
    if (threads < 1 || own < 0 || own >= cells || tab < 0 || tab >= rows) return PyErr_Format(PyExc_ValueError, "no threads, or no such place in the ledger");
    RunnerObject *self = (RunnerObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    Runner *runner = self->runner = calloc(1, sizeof *runner);
    if (!runner || !runner_start(runner)) goto failed;
    if (ledger_fd >= 0) {
        void *table = mmap(NULL, rows * (1 + cells) * sizeof *self->ledger, PROT_READ | PROT_WRITE, MAP_SHARED, ledger_fd, 0);
        if (table == MAP_FAILED) goto failed;
        self->ledger = table, self->ledger_rows = rows;
        if (tab) runner->budget.tab = self->tab = self->ledger + tab * (1 + cells);
    }
    account_init(&runner->budget, budget, self->ledger, cells, own);
    int slots = engine_slots(threads + DENSE_SLOTS);
    runner->pooled = slots - DENSE_SLOTS >= MIN_POOL;
    runner->max_live = runner->pooled ? slots - DENSE_SLOTS : MIN(slots, threads);
    return (PyObject *)self;
failed:
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(self);
    return NULL;
}

static void runner_dealloc(RunnerObject *self) {
    Runner *runner = self->runner;
    if (runner && runner_stop(runner)) {
        for (int kind = 0; kind < ENGINE_KINDS; kind++) engine_free(runner->engines[kind]);
        if (self->ledger) munmap((void *)self->ledger, ledger_size(self));
        close(runner->event_fd);
        free(runner);
    }
    free_object((PyObject *)self);
}

static void report(PyObject *callback, PyObject *result) {
    if (result) Py_DECREF(result);
    else PyErr_WriteUnraisable(callback);
}

static void tell(Run *run) {
    PyObject *values[] = {
        PyLong_FromLong(run->outcome),
        PyLong_FromUnsignedLong(run->code),
        PyBytes_FromStringAndSize(run->output[0].data, run->output[0].size),
        PyBytes_FromStringAndSize(run->output[1].data, run->output[1].size),
        PyUnicode_DecodeUTF8(run->detail ?: "", strlen(run->detail ?: ""), "replace"),
    };
    free(run->output[0].data), run->output[0].data = NULL;  // Before the callback makes its own copies.
    report(run->done, PyErr_Occurred() ? NULL
        : PyObject_CallFunctionObjArgs(run->done, values[0], values[1], values[2], values[3], values[4], NULL));
    for (int i = 0; i < 5; i++) Py_XDECREF(values[i]);
    Py_DECREF(run->done);
}

static PyObject *dispatch(RunnerObject *self, PyObject *args) {
    PyObject *on_request, *on_end;
    if (!PyArg_ParseTuple(args, "OO", &on_request, &on_end)) return NULL;
    Request *request;
    Run *run = runner_collect(self->runner, &request);
    // Requests come first: the run that made one may be among those that are freed below.
    for (Request *next; request; request = next) {
        const Span *parts = request->parts;
        report(on_request, PyObject_CallFunction(
            on_request, "KOy#y#y#y#", (unsigned long long)request->run->id, ((ContainerObject *)request->run->owner)->client,
            parts[0].data, parts[0].size, parts[1].data, parts[1].size, parts[2].data, parts[2].size, parts[3].data, parts[3].size));
        next = request->next;
        free(request);
    }
    for (Run *next; run; run = next) {
        if (run->asked) report(on_end, PyObject_CallFunction(on_end, "K", (unsigned long long)run->id));
        if (run->done) tell(run);
        for (int i = 0; i < 4; i++) Py_XDECREF((PyObject *)run->inputs[i]);
        if (run->owner) container_forget_run(run->owner);
        next = run->next;
        free(run->output[0].data), free(run->output[1].data), free(run->detail), free(run->response), free(run);
    }
    Py_RETURN_NONE;
}

static PyObject *answer(RunnerObject *self, PyObject *args) {
    unsigned long long id;
    int code, status, printable;
    Span headers, body;
    if (!PyArg_ParseTuple(args, "Kiiy#py#", &id, &code, &status, &headers.data, &headers.size, &printable, &body.data, &body.size))
        return NULL;
    Response *response = malloc(sizeof *response + headers.size + body.size);
    if (!response) return PyErr_NoMemory();
    *response = (Response){code, status, printable, headers.size, body.size};
    memcpy(mempcpy(response->data, headers.data, headers.size), body.data, body.size);
    runner_answer(self->runner, id, response);
    Py_RETURN_NONE;
}

static PyObject *cancel(RunnerObject *self, PyObject *argument) {
    unsigned long long id = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    if (id) runner_cancel(self->runner, id, NULL);
    Py_RETURN_NONE;
}

static PyObject *stop(RunnerObject *self, PyObject *unused) {
    Py_BEGIN_ALLOW_THREADS
    runner_stop(self->runner);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *file_number(RunnerObject *self, PyObject *unused) { return PyLong_FromLong(self->runner->event_fd); }

static PyMethodDef runner_methods[] = {
    {"fileno", (PyCFunction)file_number, METH_NOARGS, NULL},
    {"dispatch", (PyCFunction)dispatch, METH_VARARGS, NULL},
    {"answer", (PyCFunction)answer, METH_VARARGS, NULL},
    {"cancel", (PyCFunction)cancel, METH_O, NULL},
    {"stop", (PyCFunction)stop, METH_NOARGS, NULL},
    {0},
};

PyType_Spec runner_spec = {"wagid.wasm._native.Runner", sizeof(RunnerObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, runner_new}, {Py_tp_dealloc, runner_dealloc}, {Py_tp_methods, runner_methods}, {0}}};

// Leaves a Python error if it fails.
static bool prepare(ModuleObject *self, Prepared *prepared, EngineKind kind, int fd) {
    Runner *runner = self->runner->runner;
    Engine *engine = runner->engines[kind] ?: engine_new(kind, runner->max_live, false);
    if (!engine) return PyErr_NoMemory(), false;
    pthread_mutex_lock(&runner->lock);
    prepared->engine = runner->engines[kind] = engine;
    pthread_mutex_unlock(&runner->lock);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    WtModule *module;
    WtError *error = wasmtime_module_deserialize_file(engine->wasm, path, &module);
    if (error) return raise_wasmtime(error), false;
    error = wasmtime_linker_instantiate_pre(engine->linker, module, &prepared->pre);
    if (!error && !self->entrypoints) self->entrypoints = list_entrypoints(module);
    wasmtime_module_delete(module);
    if (error) return raise_wasmtime(error), false;
    return self->entrypoints != NULL;
}

static bool exports(const ModuleObject *self, const char *name) {
    PyObject *key = PyBytes_FromString(name);
    bool found = key && PySet_Contains(self->entrypoints, key) == 1;
    Py_XDECREF(key);
    return found;
}

static PyObject *module_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *runner;
    long long initial_memory;
    int fd, heaps, metered, grows, dense;
    if (!PyArg_ParseTuple(args, "O!iLippp", runner_type, &runner, &fd, &initial_memory, &heaps, &metered, &grows, &dense)) return NULL;
    ModuleObject *self = (ModuleObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    Module *module = &self->module;
    self->runner = (RunnerObject *)Py_NewRef(runner);
    // A pool refuses a module that does not fit its slots, such as one with several tables. It would accept
    // one with a heap of objects beside its memory, but give it two slots and so run out.
    bool pooled = self->runner->runner->pooled && heaps <= 1 && prepare(self, &module->usual, LIGHT, fd);
    if (pooled && dense) prepare(self, &module->dense, DENSE, fd);
    PyErr_Clear();
    if (!pooled && !prepare(self, &module->usual, ON_DEMAND, fd)) return Py_DECREF(self), NULL;
    module->initial_memory = initial_memory;
    module->heaps = MAX(heaps, 1);
    module->metered = metered;
    module->has_grow_hook = grows;
    module->has_start = grows && exports(self, "wagid:start");
    module->has_initialize = exports(self, "_initialize");
    return (PyObject *)self;
}

static void module_dealloc(ModuleObject *self) {
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    if (self->module.usual.pre) wasmtime_instance_pre_delete(self->module.usual.pre);
    if (self->module.dense.pre) wasmtime_instance_pre_delete(self->module.dense.pre);
    Py_XDECREF(self->entrypoints);
    Py_XDECREF((PyObject *)self->runner);
    free_object((PyObject *)self);
}

static PyMemberDef module_members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(ModuleObject, weak_references), READONLY, NULL},
    {0},
};

PyType_Spec module_spec = {"wagid.wasm._native.Module", sizeof(ModuleObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, module_new}, {Py_tp_dealloc, module_dealloc}, {Py_tp_members, module_members}, {0}}};
