// The kernels that multiply integers, which alone gain from VNNI or from NEON's dot product.
#pragma once

#include "integer_attention.h"
#include "integer_linear.h"
#include "integer_self_attention.h"

#define INTEGER_KERNELS {integer_linear, integer_attention, integer_self_attention}
