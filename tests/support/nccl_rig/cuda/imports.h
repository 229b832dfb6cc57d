/* Redirects a function that a loaded library imports. */
#pragma once

/* Makes the library with this dlopen handle, and nothing else in the process, call `replacement`. */
void redirect_import(void *handle, const char *name, const void *replacement);
