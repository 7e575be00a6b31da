// From LLVM's C API, whose headers do not come with the library. Each `void*` is a handle.
#pragma once

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void* LLVMAddFunction(void* module, const char* name, void* type);
void LLVMAddSymbol(const char* name, void* address);
void* LLVMAppendBasicBlockInContext(void* context, void* function, const char* name);
void* LLVMBuildAlloca(void* builder, void* type, const char* name);
void* LLVMBuildCall2(void* builder, void* type, void* function, void** arguments, unsigned count, const char* name);
void* LLVMBuildGEP2(void* builder, void* type, void* address, void** indices, unsigned count, const char* name);
void* LLVMBuildLoad2(void* builder, void* type, void* address, const char* name);
void* LLVMBuildRetVoid(void* builder);
void* LLVMBuildSelect(void* builder, void* condition, void* if_true, void* if_false, const char* name);
void* LLVMBuildStore(void* builder, void* value, void* address);
void* LLVMBuildStructGEP2(void* builder, void* type, void* address, unsigned index, const char* name);
void* LLVMConstAllOnes(void* type);
void* LLVMConstNull(void* type);
void* LLVMContextCreate();
void LLVMContextSetDiscardValueNames(void* context, int discard);
unsigned LLVMCountParams(void* function);
void* LLVMCreateBuilderInContext(void* context);
void LLVMDisposeBuilder(void* builder);
void* LLVMFunctionType(void* result, void** parameters, unsigned count, int is_variadic);
void* LLVMGetBasicBlockParent(void* block);
void* LLVMGetElementType(void* type);
void* LLVMGetEntryBasicBlock(void* function);
void* LLVMGetFirstFunction(void* module);
void* LLVMGetFirstInstruction(void* block);
void* LLVMGetFirstUse(void* value);
void* LLVMGetInstructionParent(void* instruction);
void* LLVMGetModuleContext(void* module);
void* LLVMGetNamedFunction(void* module, const char* name);
void* LLVMGetNextFunction(void* function);
void* LLVMGetOperand(void* instruction, unsigned index);
void* LLVMGetParam(void* function, unsigned index);
void LLVMGetParams(void* function, void** parameters);
void* LLVMGetUser(void* use);
const char* LLVMGetValueName(void* value);
void* LLVMGlobalGetValueType(void* value);
void LLVMInstructionEraseFromParent(void* instruction);
int LLVMIsNull(void* value);
void LLVMLinkInMCJIT();
void LLVMParseCommandLineOptions(int count, const char* const* options, const char* overview);
void* LLVMPointerTypeInContext(void* context, unsigned address_space);
void LLVMPositionBuilderAtEnd(void* builder, void* block);
void LLVMPositionBuilderBefore(void* builder, void* instruction);
void LLVMReplaceAllUsesWith(void* old_value, void* new_value);
void* LLVMRunPasses(void* module, const char* passes, void* machine, void* options);
void* LLVMStructTypeInContext(void* context, void** members, unsigned count, int is_packed);
void* LLVMTypeOf(void* value);
void* LLVMVoidTypeInContext(void* context);
}
// NOLINTEND(readability-identifier-naming)
