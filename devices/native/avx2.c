#define LANES 8
#include "kernels.h"
