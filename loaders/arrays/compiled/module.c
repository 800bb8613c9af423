/* The Python module, on the stable ABI. _loop.pyi describes its functions. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>
#include <sys/stat.h>

#include "loop.h"
#include "scatter.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* An output this large would only push the stored values and Python's objects out of the cache. */
enum { STREAMED_BYTES = 1 << 21 };

static const Kernels *kernels;

/* Keeps a source's descriptor, path or memory valid while the GIL is released. */
typedef struct {
    PyObject *object;
    Py_buffer view;
} Held;

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

/* Borrows `count` int64, or any number of them if `count` is negative. None gives a NULL `buf`. */
static bool borrow_numbers(PyObject *object, Py_ssize_t count, Py_buffer *view) {
    if (object == Py_None) return true;
    if (PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) return false;
    const bool is_int64 = view->itemsize == 8 && (!strcmp(view->format, "l") || !strcmp(view->format, "q"));
    if (!is_int64 || (uintptr_t)view->buf % 8) return refuse("Numbers must be aligned int64.");
    return count < 0 || view->len / 8 == count || refuse("An array has the wrong number of entries.");
}

static bool hold_source(PyObject *item, PyObject *opened, Source *source, Held *held) {
    source->descriptor = -1;
    if (!PyUnicode_Check(item)) {
        if (PyObject_GetBuffer(item, &held->view, PyBUF_SIMPLE)) return false;
        source->memory = held->view.buf, source->memory_bytes = held->view.len;
        return true;
    }
    if ((held->object = Py_XNewRef(PyDict_GetItem(opened, item)))) {
        source->descriptor = PyObject_AsFileDescriptor(held->object);
        return source->descriptor >= 0;
    }
    return PyUnicode_FSConverter(item, &held->object) && (source->path = PyBytes_AsString(held->object));
}

/* Chains the boxes of each source, so that a file is opened once, and runs the job. */
static PyObject *run(Job *job, PyObject *items, PyObject *opened, const int64_t *which, Py_ssize_t count) {
    const Py_ssize_t known = PyList_Size(items), most = known < count ? known : count;
    Py_ssize_t used = 0, *slots = PyMem_Calloc((size_t)known, sizeof *slots);
    int64_t *next = PyMem_Calloc((size_t)count, sizeof *next);
    Source *sources = PyMem_Calloc((size_t)most, sizeof *sources);
    Held *held = PyMem_Calloc((size_t)most, sizeof *held);
    Status status = slots && next && sources && held ? DONE : NO_MEMORY;
    for (Py_ssize_t box = 0; box < count && !status; box++) {
        const int64_t number = which[box];
        if (number < 0 || number >= known) {
            status = BAD_BOX;
            break;
        }
        if (!slots[number]) {
            PyObject *item = PySequence_GetItem(items, (Py_ssize_t)number);
            if (!item || !hold_source(item, opened, &sources[used], &held[used])) status = GAVE_UP;
            Py_XDECREF(item);
            sources[used].first = sources[used].last = box;
            slots[number] = ++used;
        }
        Source *source = &sources[slots[number] - 1];
        next[source->last] = box, next[box] = -1, source->last = box;
    }
    job->next = next;
    if (!status) {
        Py_BEGIN_ALLOW_THREADS
        status = copy_boxes(job, sources, used);
        Py_END_ALLOW_THREADS
    }
    while (used--) {
        Py_XDECREF(held[used].object);
        PyBuffer_Release(&held[used].view);
    }
    PyMem_Free(slots), PyMem_Free(next), PyMem_Free(sources), PyMem_Free(held);
    if (status == NO_MEMORY) PyErr_NoMemory();
    if (status == BAD_BOX) refuse("A box lies outside its source or the output.");
    return PyErr_Occurred() ? NULL : PyBool_FromLong(status == DONE);
}

static bool describe_output(Job *job, const Py_buffer *out, PyObject *strides) {
    job->conversion.out_size = out->itemsize;
    if (!is_valid(&job->conversion)) return refuse("The conversion does not fit the output.");
    if (out->ndim && !(out->shape && out->strides)) return refuse("The output has no strides.");
    if (out->ndim > MAX_AXES || PyTuple_Size(strides) > out->ndim) return refuse("There are too many axes.");
    job->conversion.streams = out->len >= STREAMED_BYTES;
    job->conversion.origin = out->buf;
    job->out = out->buf, job->out_rank = out->ndim, job->rank = (int)PyTuple_Size(strides);
    for (int axis = 0; axis < out->ndim; axis++)
        job->out_shape[axis] = out->shape[axis], job->out_strides[axis] = out->strides[axis];
    for (int axis = 0; axis < job->rank; axis++)
        if ((job->strides[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides, axis))) < 0)
            return !PyErr_Occurred() && refuse("A stride is negative.");
    return true;
}

static bool describe_tables(Conversion *c, PyObject *tables) {
    const size_t floats = (size_t)PyBytes_Size(tables) / 2 / sizeof(float);
    if (floats <= BLOCK || c->type == UNCHANGED) return refuse("The tables do not fit the conversion.");
    c->means = PyBytes_AsString(tables), c->deviations = c->means + floats * sizeof(float);
    c->period = floats - BLOCK;
    return true;
}

static bool describe_unpacking(Conversion *c, PyObject *numbers) {
    Unpacking *u = &c->unpacking;
    c->unpacks = true;
    return PyArg_ParseTuple(numbers, "ppffffdd", &u->is_wide, &u->scales, &u->gap, &u->other_gap, &u->least,
                            &u->most, &u->factor, &u->addend);
}

static bool describe_chunks(Job *job, PyObject *encoding) {
    Py_ssize_t filters, bytes, fill_bytes;
    PyObject *names, *fill;
    if (!PyTuple_Check(encoding)) return refuse("Chunks need an encoding.");
    if (!PyArg_ParseTuple(encoding, "SnS", &names, &bytes, &fill)) return false;
    filters = PyBytes_Size(names), fill_bytes = PyBytes_Size(fill);
    if (filters > MAX_FILTERS || bytes < 1 || bytes > INT32_MAX) return refuse("The chunks are too large.");
    if (fill_bytes && fill_bytes != job->conversion.size) return refuse("The fill is not one value.");
    job->fill = fill_bytes ? PyBytes_AsString(fill) : NULL;
    job->decoder = (Decoder){
        .kernels = job->kernels,
        .filters = (const unsigned char *)PyBytes_AsString(names),
        .filter_count = (int)filters,
        .chunk_bytes = (size_t)bytes,
        .item_bytes = (size_t)job->conversion.size,
    };
    while (filters--)
        if (!is_linked(job->decoder.filters[filters])) return refuse("A filter is not linked.");
    return true;
}

static PyObject *copy(PyObject *module, PyObject *arguments) {
    PyObject *items, *opened, *strides, *target, *encoding, *conversion, *result = NULL;
    PyObject *which, *starts, *rows, *parts, *chunks, *tables = NULL, *unpacking = NULL;
    Py_buffer views[6] = {{0}};
    Job job = {.kernels = kernels};
    Conversion *c = &job.conversion;
    long long size;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "O!O!OOO!OO!OOOO", &PyList_Type, &items, &PyDict_Type, &opened, &which,
                          &starts, &PyTuple_Type, &strides, &target, &PyTuple_Type, &conversion, &rows,
                          &parts, &chunks, &encoding) ||
        !PyArg_ParseTuple(conversion, "iLppppddffff|SO!", &c->type, &size, &c->swaps, &c->clips, &c->checks,
                          &c->scales, &c->low, &c->high, &c->subtrahend, &c->divisor, &c->factor, &c->addend,
                          &tables, &PyTuple_Type, &unpacking) ||
        (tables && PyBytes_Size(tables) && !describe_tables(c, tables)) ||
        (unpacking && !describe_unpacking(c, unpacking)))
        return NULL;
    c->size = size;
    if (((which != Py_None && starts != Py_None) || refuse("Boxes need sources and starts.")) &&
        !PyObject_GetBuffer(target, &views[5], PyBUF_STRIDED) && describe_output(&job, &views[5], strides) &&
        (chunks == Py_None || describe_chunks(&job, encoding)) && borrow_numbers(which, -1, &views[0])) {
        const Py_ssize_t count = views[0].len / 8;
        if (borrow_numbers(starts, count, &views[1]) && borrow_numbers(rows, count, &views[2]) &&
            borrow_numbers(parts, count * 2 * job.rank, &views[3]) &&
            borrow_numbers(chunks, count * 3, &views[4])) {
            job.starts = views[1].buf, job.rows = views[2].buf;
            job.parts = views[3].buf, job.chunks = views[4].buf;
            result = run(&job, items, opened, views[0].buf, count);
        }
    }
    for (int i = 0; i < 6; i++) PyBuffer_Release(&views[i]);
    return result;
}

static PyObject *scatter(PyObject *module, PyObject *arguments) {
    PyObject *counts, *rows, *target;
    Py_buffer values, indices, places, numbers[2] = {{0}}, out = {0};
    long long index_size, width;
    Scatter job = {0};
    Status status = BAD_BOX;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "y*py*LOOz*LO", &values, &job.is_float, &indices, &index_size, &counts,
                          &rows, &places, &width, &target))
        return NULL;
    if (!PyObject_GetBuffer(target, &out, PyBUF_CONTIG) && borrow_numbers(counts, -1, &numbers[0]) &&
        borrow_numbers(rows, numbers[0].len / 8, &numbers[1]) && numbers[1].buf && out.ndim == 2 &&
        out.itemsize && index_size > 0 && values.len / out.itemsize == indices.len / index_size &&
        (!places.buf || places.len / 4 == width)) {
        job.values = values.buf, job.indices = indices.buf, job.entries = values.len / out.itemsize;
        job.value_size = out.itemsize, job.index_size = index_size;
        job.counts = numbers[0].buf, job.rows = numbers[1].buf, job.row_count = numbers[0].len / 8;
        job.places = places.buf, job.width = width;
        job.out = out.buf, job.out_rows = out.shape[0], job.out_width = out.shape[1];
        Py_BEGIN_ALLOW_THREADS
        status = scatter_rows(&job);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&values), PyBuffer_Release(&indices), PyBuffer_Release(&places);
    PyBuffer_Release(&numbers[0]), PyBuffer_Release(&numbers[1]), PyBuffer_Release(&out);
    if (status == BAD_BOX && !PyErr_Occurred()) refuse("The entries do not fit the output.");
    return PyErr_Occurred() ? NULL : PyBool_FromLong(status == DONE);
}

static bool has_identity(const char *path, const int64_t *identity) {
    struct stat status;
    const uint64_t second = 1000000000;
    return !stat(path, &status) && status.st_size == identity[0] && status.st_ino == (uint64_t)identity[1] &&
           (uint64_t)status.st_mtim.tv_sec * second + (uint64_t)status.st_mtim.tv_nsec == (uint64_t)identity[2] &&
           (uint64_t)status.st_ctim.tv_sec * second + (uint64_t)status.st_ctim.tv_nsec == (uint64_t)identity[3];
}

static PyObject *are_unchanged(PyObject *module, PyObject *arguments) {
    PyObject *names, *table, *chosen;
    Py_buffer files = {0}, which = {0};
    Status status = BAD_BOX;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "SOO", &names, &table, &chosen)) return NULL;
    const char *paths = PyBytes_AsString(names); /* Python ends all bytes with a zero. */
    const Py_ssize_t path_bytes = PyBytes_Size(names);
    if (borrow_numbers(table, -1, &files) && borrow_numbers(chosen, -1, &which)) {
        status = DONE;
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < which.len / 8 && !status; i++) {
            const int64_t number = ((const int64_t *)which.buf)[i];
            const int64_t *row = number < 0 || number >= files.len / 40 ? NULL : (int64_t *)files.buf + 5 * number;
            const int64_t start = row ? row[0] : -1;
            if (start < 0 || start > path_bytes) status = BAD_BOX;
            else if (!has_identity(paths + start, row + 1)) status = GAVE_UP;
        }
        Py_END_ALLOW_THREADS
        if (status == BAD_BOX) refuse("A file is not in the table.");
    }
    PyBuffer_Release(&files), PyBuffer_Release(&which);
    return status == BAD_BOX ? NULL : PyBool_FromLong(status == DONE);
}

static PyObject *link_library(PyObject *module, PyObject *arguments) {
    unsigned char filter;
    PyObject *path;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "bO&", &filter, PyUnicode_FSConverter, &path)) return NULL;
    const bool found = link_filter(filter, PyBytes_AsString(path));
    Py_DECREF(path);
    return PyBool_FromLong(found);
}

static PyObject *instruction_set(PyObject *module, PyObject *arguments) {
    const char *wanted = "";
    (void)module;
    if (!PyArg_ParseTuple(arguments, "|s", &wanted)) return NULL;
    for (const Kernels *const *each = usable_kernels(); *each; each++)
        if (!strcmp((*each)->name, wanted)) kernels = *each;
    return PyUnicode_FromString(kernels->name);
}

static PyMethodDef functions[] = {
    {"copy", copy, METH_VARARGS, NULL},
    {"scatter", scatter, METH_VARARGS, NULL},
    {"are_unchanged", are_unchanged, METH_VARARGS, NULL},
    {"link", link_library, METH_VARARGS, NULL},
    {"instruction_set", instruction_set, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_loop", .m_methods = functions};

PyMODINIT_FUNC PyInit__loop(void) {
    kernels = *usable_kernels();
    return PyModuleDef_Init(&definition);
}
