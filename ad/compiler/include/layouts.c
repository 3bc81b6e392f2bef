/* Checks the struct layouts of python.h against objects whose contents layouts.py knows. */

/* The shape pointer is dereferenced only after the fields on both sides of it have matched. */
int fg_knows_array(object *x, object *type, object *base, object *elements, char *data, int ndim, const i64 *shape,
                   int is_contiguous, int is_aligned, int is_writeable) {
  array *a = (array *)BODY(x);
  int flags = is_contiguous * CONTIGUOUS | is_aligned * ALIGNED | is_writeable * WRITEABLE;
  return TYPE(x) == type && a->data == data && a->ndim == ndim && a->base == base && a->dtype == elements &&
         (a->flags & (CONTIGUOUS | ALIGNED | WRITEABLE)) == flags && !memcmp(a->shape, shape, ndim * sizeof *shape);
}

int fg_knows_dtype(object *x, object *scalar_type, const char *letters) {
  dtype *d = (dtype *)BODY(x);
  return d->scalar_type == scalar_type && d->kind == letters[0] && d->code == letters[1] && d->byte_order == letters[2];
}

int fg_knows_number(object *x, const char *content, long size) { return !memcmp(BODY(x), content, size); }
