/* For a program with thousands of statements in a row, on which this pass takes quadratic time. */
#if !defined(__clang__) && __GNUC__ >= 12
#pragma GCC optimize("no-dse")
#endif
