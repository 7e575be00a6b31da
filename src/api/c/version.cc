#include "longfold/longfold.h"

const char* longfold_version() { return LONGFOLD_RELEASE; }
