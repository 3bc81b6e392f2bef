/* The runtime: one thread, and memory from malloc that is freed before the call returns. */

typedef struct {
  fg_context context;
  char **blocks; /* what loops have saved for their derivatives */
  i64 capacity, warning;
} fg_call;

static int fg_poll(fg_context *context) {
  context->fuel = 1LL << 62;
  return 0;
}

/* The only host calls in exported code are warnings. This records the first. */
static int fg_warn(fg_context *context, i64 number, char **arrays) {
  fg_call *call = (fg_call *)context;
  if (!call->warning) call->warning = number + 1;
  return 0;
}

static int fg_each(fg_context *context, fg_task *task, char **parameters, char *arena, i64 size, i64 batch_elements, int threaded) {
  for (i64 batch_element = 0; batch_element < batch_elements; batch_element++) FG_TRY(task(context, parameters, arena, batch_element));
  return 0;
}

static int fg_grow(fg_context *context, fg_tape *tape, i64 record_size, i64 least, i64 most) {
  fg_call *call = (fg_call *)context;
  i64 count = 2 * tape->capacity + 8;
  count = count < least ? least : count > most ? most : count;
  if ((u64)count > (size_t)-1 / 2 / record_size) return FG_MEMORY;
  if (tape->slot < 0) {
    if (context->tapes.count == call->capacity) {
      char **blocks = realloc(call->blocks, (2 * call->capacity + 8) * sizeof *blocks);
      if (!blocks) return FG_MEMORY;
      call->blocks = blocks, call->capacity = 2 * call->capacity + 8;
    }
    call->blocks[tape->slot = context->tapes.count++] = 0;
  }
  char *start = realloc(call->blocks[tape->slot], count * record_size);
  if (!start) return FG_MEMORY;
  tape->start = call->blocks[tape->slot] = start, tape->capacity = count;
  return 0;
}

static void fg_release(fg_context *context, i64 count) {
  while (context->tapes.count > count) free(((fg_call *)context)->blocks[--context->tapes.count]);
}

/* Gives 1 if memory runs out, 2 + k if check k fails, -1 - k after warning k, and otherwise 0. */
static int fg_run(fg_task *program, char **parameters, size_t arena_size) {
  fg_call call = {.context = {.poll = fg_poll, .host = fg_warn, .map = fg_each, .grow = fg_grow, .release = fg_release}};
  char *arena = arena_size ? malloc(arena_size) : 0;
  int status = arena_size && !arena ? FG_MEMORY : program(&call.context, parameters, arena, 0);
  fg_release(&call.context, 0);
  free(call.blocks);
  free(arena);
  return (int)(status == FG_CHECK ? 2 + call.context.report.check : status ? 1 : -call.warning);
}
