/* Python's side of the kernel: take buffers, check their sizes, and release the GIL.
 * native.pyi describes each function. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

enum { MOST_BUFFERS = 10, CHECKSUM_BYTES = 8 };
static const int64_t LARGEST = INT64_C(1) << 31; /* of a block's size, or of a width */

/* The buffers of one call, which are released together. */
typedef struct {
    Py_buffer views[MOST_BUFFERS];
    int count;
    bool failed;
} Buffers;

static void *take(Buffers *held, PyObject *array, int flags, int64_t item_size, int64_t *items) {
    *items = 0;
    if (held->failed || PyObject_GetBuffer(array, &held->views[held->count], flags) < 0) {
        held->failed = true;
        return NULL;
    }
    Py_buffer *view = &held->views[held->count++];
    uintptr_t alignment = item_size % 8 == 0 && !(flags & PyBUF_ND) ? 8 : 1;
    if (item_size <= 0 || view->len % item_size || (uintptr_t)view->buf % alignment) held->failed = true;
    else *items = view->len / item_size;
    return view->buf;
}

static const int64_t *numbers_in(Buffers *held, PyObject *array, int64_t *count) {
    return take(held, array, PyBUF_SIMPLE, 8, count);
}

static int64_t *numbers_out(Buffers *held, PyObject *array, int64_t *count) {
    return take(held, array, PyBUF_WRITABLE, 8, count);
}

/* Blocks and ids need no alignment. */
static uint8_t *items_of(Buffers *held, PyObject *array, int flags, int64_t size, int64_t *count) {
    return take(held, array, flags | PyBUF_ND, size, count);
}

static void require(Buffers *held, bool condition) { held->failed |= !condition; }

/* Release the buffers, and return the result, or raise if the arguments did not fit. */
static PyObject *finish(Buffers *held, PyObject *result) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
    if (!held->failed) return result;
    Py_XDECREF(result);
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the kernel's arrays do not fit each other");
    return NULL;
}

static bool within(int64_t offset, int64_t bytes, int64_t size) {
    return 0 <= offset && offset <= size - bytes;
}

static Fields fields_of(Buffers *held, PyObject *array) {
    int64_t count;
    const Fields *given = take(held, array, PyBUF_SIMPLE, sizeof(Fields), &count);
    Fields fields = {0};
    require(held, count == 1);
    if (held->failed) return fields;
    fields = *given;
    require(held, 0 < fields.width && fields.width < LARGEST && fields.size < LARGEST);
    require(held, CHECKSUM_BYTES <= fields.size && 0 < fields.id_size && fields.id_size < LARGEST);
    if (held->failed) return fields;
    int64_t bit_fields[] = {fields.loss_mask, fields.doc_start, fields.token_types};
    for (int i = 0; i < 3; i++)
        require(held, bit_fields[i] == -1 || within(bit_fields[i], (fields.width + 7) / 8, fields.size));
    require(held, within(fields.ids, fields.width * fields.id_size, fields.size));
    require(held, fields.length == -1 || within(fields.length, 4, fields.size));
    return fields;
}

/* `flags` may be None where only ids are wanted. */
static Tokens tokens_of(Buffers *held, PyObject *ids, PyObject *flags, PyObject *lengths,
                        int64_t id_size, int access) {
    Tokens tokens = {.id_size = id_size};
    tokens.ids = items_of(held, ids, access, id_size, &tokens.size);
    int64_t flag_count = tokens.size;
    if (flags != Py_None) tokens.flags = items_of(held, flags, access, 1, &flag_count);
    tokens.lengths = take(held, lengths, access, 8, &tokens.count);
    require(held, flag_count == tokens.size);
    return tokens;
}

static const int64_t *starts_of(Buffers *held, PyObject *array, Tokens tokens) {
    int64_t count;
    const int64_t *starts = numbers_in(held, array, &count);
    require(held, count == tokens.count);
    return starts;
}

static PyObject *call_read_runs(PyObject *module, PyObject *args) {
    PyObject *source, *edges, *layout, *runs, *ids, *flags, *lengths;
    unsigned long long hash;
    int read_flags;
    if (!PyArg_ParseTuple(args, "OOiKOOOOO", &source, &edges, &read_flags, &hash, &layout, &runs, &ids,
                          &flags, &lengths))
        return NULL;
    Buffers held = {.count = 0};
    Fields fields = fields_of(&held, layout);
    Shards from = {.read_flags = read_flags, .hash = (Hash)(size_t)hash, .count = 1};
    Window window = {0};
    int64_t edge_count, size = -1;
    if (hash) from.shards = take(&held, source, PyBUF_SIMPLE, sizeof(Shard), &from.count);
    else window.blocks = items_of(&held, source, PyBUF_SIMPLE, fields.size, &window.count);
    from.edges = numbers_in(&held, edges, &edge_count);
    Tokens out = tokens_of(&held, ids, flags, lengths, fields.id_size, PyBUF_WRITABLE);
    const int64_t *starts = starts_of(&held, runs, out);
    require(&held, edge_count == from.count + 1 && (hash || window.blocks));
    if (!held.failed) {
        Py_BEGIN_ALLOW_THREADS
        size = read_runs(from, fields, window, starts, out);
        Py_END_ALLOW_THREADS
    }
    return finish(&held, PyLong_FromLongLong(size));
}

static PyObject *call_read_ids(PyObject *module, PyObject *args) {
    PyObject *edges, *runs, *ids, *flags, *lengths;
    long long offset, id_size, id_limit;
    int descriptor;
    if (!PyArg_ParseTuple(args, "iLLLOOOOO", &descriptor, &offset, &id_size, &id_limit, &edges, &runs,
                          &ids, &flags, &lengths))
        return NULL;
    Buffers held = {.count = 0};
    IdFile from = {.descriptor = descriptor, .offset = offset, .id_limit = id_limit};
    int64_t edge_count, size = -1;
    from.edges = numbers_in(&held, edges, &edge_count);
    from.documents = edge_count - 1;
    Tokens out = tokens_of(&held, ids, flags, lengths, id_size, PyBUF_WRITABLE);
    const int64_t *starts = starts_of(&held, runs, out);
    require(&held, out.flags && (id_size == 2 || id_size == 4));
    if (!held.failed) {
        Py_BEGIN_ALLOW_THREADS
        size = read_ids(from, starts, out);
        Py_END_ALLOW_THREADS
    }
    return finish(&held, PyLong_FromLongLong(size));
}

static PyObject *call_build_batch(PyObject *module, PyObject *args) {
    PyObject *ids, *flags, *lengths, *wide, *narrow;
    int shifted, isolated, padded, left;
    long long id_size, width, pad_id;
    if (!PyArg_ParseTuple(args, "OOOLppppLLOO", &ids, &flags, &lengths, &id_size, &shifted, &isolated,
                          &padded, &left, &width, &pad_id, &wide, &narrow))
        return NULL;
    Buffers held = {.count = 0};
    Form form = {shifted, isolated, padded, left, width, pad_id};
    Batch batch = {0};
    bool masks = shifted || !isolated, counts = shifted || isolated || left;
    int64_t wide_count, narrow_count, planes = 2 + masks + counts;
    Tokens tokens = tokens_of(&held, ids, flags, lengths, id_size, PyBUF_SIMPLE);
    int64_t *arrays = numbers_out(&held, wide, &wide_count), size = wide_count / planes;
    require(&held, tokens.flags && (id_size == 2 || id_size == 4));
    require(&held, 0 <= width && width < LARGEST && size < LARGEST);
    if (isolated) {
        batch.edges = take(&held, narrow, PyBUF_WRITABLE, 4, &narrow_count);
        require(&held, narrow_count == (padded ? 1 : 2) * size + 1 && (uintptr_t)batch.edges % 4 == 0);
    }
    bool whole = false;
    if (!held.failed) {
        batch.capacity = size;
        batch.ids = arrays;
        batch.labels = arrays + size;
        if (masks) batch.mask = arrays + 2 * size;
        if (counts) batch.positions = arrays + (planes - 1) * size;
        if (isolated && !padded) batch.documents = batch.edges + size + 1;
        Py_BEGIN_ALLOW_THREADS
        whole = build_batch(tokens, form, &batch);
        Py_END_ALLOW_THREADS
    }
    require(&held, whole && batch.tokens == size);
    return finish(&held, Py_BuildValue("LL", (long long)batch.document_count, (long long)batch.longest));
}

static PyObject *call_best_fit(PyObject *module, PyObject *args) {
    PyObject *lengths, *longest_first, *order, *counts;
    long long width;
    if (!PyArg_ParseTuple(args, "OOLOO", &lengths, &longest_first, &width, &order, &counts)) return NULL;
    Buffers held = {.count = 0};
    int64_t count, sizes[3], rows = -1;
    const int64_t *tokens = numbers_in(&held, lengths, &count);
    const int64_t *sorted = numbers_in(&held, longest_first, &sizes[0]);
    int64_t *documents = numbers_out(&held, order, &sizes[1]), *each = numbers_out(&held, counts, &sizes[2]);
    require(&held, sizes[0] == count && sizes[1] == count && sizes[2] == count);
    if (!held.failed) {
        Py_BEGIN_ALLOW_THREADS
        rows = best_fit(tokens, sorted, count, width, documents, each);
        Py_END_ALLOW_THREADS
    }
    require(&held, rows >= 0);
    return finish(&held, PyLong_FromLongLong(rows));
}

static PyMethodDef functions[] = {
    {"read_runs", call_read_runs, METH_VARARGS, NULL},
    {"read_ids", call_read_ids, METH_VARARGS, NULL},
    {"build_batch", call_build_batch, METH_VARARGS, NULL},
    {"best_fit", call_best_fit, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "native", .m_methods = functions};

PyMODINIT_FUNC PyInit_native(void) { return PyModuleDef_Init(&definition); }
