// See gloo/context.h in this folder.
#include <gloo/context.h>
