/* For jitted.profile: while the program runs, another thread samples *fg_position, the current source line. */

volatile i64 *volatile fg_position;

#define FG_AT(line) *(volatile i64 *)&context->report.position = line
#define FG_BEGIN() FG_AT(-1), fg_position = &context->report.position
#define FG_END() fg_position = 0
