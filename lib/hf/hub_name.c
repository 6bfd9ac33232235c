#include "lib/hf/hub_name.h"

#include <regex.h>
#include <stdlib.h>

#include "lib/base/error.h"
#include "lib/base/files.h"

#define WORD "([A-Za-z0-9_.]+(-[A-Za-z0-9_.]+)*)"  // the hub allows no "--" in a name
#define MAX_NOTE_BYTES 4096

// `pattern` has two WORDs: the owner and the model.
static char *find_name(const char *pattern, const char *text) {
    regex_t expression;
    regmatch_t groups[4];
    if (regcomp(&expression, pattern, REG_EXTENDED) != 0) fail_run("out of host memory");
    bool found = regexec(&expression, text, 4, groups, 0) == 0;
    regfree(&expression);
    if (!found) return NULL;
    return format_text("%.*s/%.*s", (int)(groups[1].rm_eo - groups[1].rm_so), text + groups[1].rm_so,
                       (int)(groups[3].rm_eo - groups[3].rm_so), text + groups[3].rm_so);
}

typedef struct {
    char *path, *text;
} Note;

static void read_note(void *context) {
    Note *note = context;
    note->text = read_whole_file(note->path, MAX_NOTE_BYTES, NULL);
}

char *hub_name_of(const char *folder) {
    char *real_folder = realpath(folder, NULL);
    char *name = real_folder ? find_name("/models--" WORD "--" WORD "/snapshots/[^/]+$", real_folder) : NULL;
    Note note = {format_text("%s/.cache/hub_name", folder), NULL};
    Failure failure;  // is no reason to lose an export
    if (!name && path_exists(note.path) && try_call(read_note, &note, &failure)) {
        name = find_name("^" WORD "/" WORD "\n?$", note.text);
    }
    free(real_folder), free(note.path), free(note.text);
    return name;
}
