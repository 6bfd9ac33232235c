#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "test/check.h"

static void writers_share_a_file_at_offsets(void) {
    write_text("a", "old contents");
    File first = file_create("a");
    file_write(&first, "hello", 5, 0);
    File second = file_open_for_writing("a");
    file_write(&second, " world", 6, 5);
    file_sync(&second);
    file_close(&first);
    file_close(&second);
    sync_directory(".");

    size_t bytes = 0;
    char *text = read_whole_file("a", 11, &bytes);
    CHECK(bytes == 11);
    CHECK_TEXT(text, "hello world");
    File file = file_open("a");
    file_read(&file, text, 5, 6);
    CHECK_TEXT(text, "world world");
    CHECK_REFUSED(file_read(&file, text, 6, 6), "a: expected at least 12 bytes, found 11.*");
    CHECK_REFUSED(read_whole_file("a", 10, NULL), "a: expected at most 10 bytes, found 11.");
    file_close(&file);
    free(text);
}

static void what_is_not_a_file_is_named(void) {
    make_directories("folder");
    CHECK(mkfifo("pipe", 0600) == 0 && symlink("nowhere", "link") == 0);
    write_text("pointer", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n");
    CHECK_REFUSED(file_open("missing"), "missing: cannot open: No such file*");
    CHECK_REFUSED(file_open("folder"), "folder: expected a file, found a folder.");
    CHECK_REFUSED(file_open("pipe"), "pipe: expected a file, found a pipe*");
    CHECK_REFUSED(file_open("link"), "link: this link leads to no file*");
    CHECK_REFUSED(read_whole_file("pointer", 1000, NULL), "pointer: *Git LFS pointer*git lfs pull*");
}

static void write_past_a_size_limit(void) {
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4, 4});
    write_text("a", "the first write is short, the second fails");
}

static void a_failed_write_fails_the_run(void) {
    CHECK_FAILS(write_past_a_size_limit(), EXIT_RUN_FAILED, "a: cannot write: File too large.");
    CHECK_FAILS(file_create("missing/a"), EXIT_RUN_FAILED, "missing/a: cannot create*");
}

static void folders_are_made_and_listed_in_order(void) {
    make_directories("a/b//c/");
    make_directories("a/b");
    write_text("a/Z", "");
    write_text("a/.hidden", "");
    CHECK(is_directory("a/b/c") && path_exists("a/Z") && !is_directory("a/Z") && !path_exists("a/z"));
    Listing listing = list_directory("a");
    const char *expected[] = {".hidden", "Z", "b"};
    CHECK(listing.count == COUNT_OF(expected));
    for (int i = 0; i < COUNT_OF(expected); i++) CHECK_TEXT(listing.names[i], expected[i]);
    listing_free(&listing);
    CHECK_REFUSED(make_directories("a/Z/d"), "a/Z: cannot make this folder*");
    CHECK_REFUSED(list_directory("missing"), "missing: cannot list*");
}

static void removing_a_tree_never_follows_a_link(void) {
    make_directories("tree/inner");
    make_directories("kept");
    write_text("tree/inner/file", "");
    write_text("kept/file", "");
    CHECK(symlink("../kept", "tree/link") == 0 && symlink("kept", "link") == 0 && symlink("kept", "slashed") == 0);
    remove_tree("tree");
    remove_tree("link");
    remove_tree("slashed/");
    remove_tree("missing");
    CHECK(!path_exists("tree") && !path_exists("link") && !path_exists("slashed") && path_exists("kept/file"));
}

static void a_tree_is_measured_and_renamed(void) {
    make_directories("tree/inner");
    write_text("tree/a", "123");
    write_text("tree/inner/b", "4567");
    CHECK(symlink("inner", "tree/link") == 0);
    rename_path("tree", "moved");
    CHECK(tree_bytes("moved") == 7 && tree_bytes("moved/a") == 3 && tree_bytes("tree") == 0);
    CHECK_FAILS(rename_path("tree", "moved"), EXIT_RUN_FAILED, "tree: cannot rename to moved: No such file*");
}

int main(void) {
    RUN(writers_share_a_file_at_offsets);
    RUN(what_is_not_a_file_is_named);
    RUN(a_failed_write_fails_the_run);
    RUN(folders_are_made_and_listed_in_order);
    RUN(removing_a_tree_never_follows_a_link);
    RUN(a_tree_is_measured_and_renamed);
    return tests_exit_status();
}
