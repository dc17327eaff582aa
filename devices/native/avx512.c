#define LANES 16
#include "kernels.h"
