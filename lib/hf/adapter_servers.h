// Which servers cannot load an adapter of the modules that were chosen. docs/lora.md has the sources.
#pragma once

#include "lib/hf/config.h"
#include "lib/state/adapters.h"

BEGIN_C_LINKAGE

void adapter_servers_print(const Adapters *adapters, const Config *config);  // says nothing if all can

END_C_LINKAGE
