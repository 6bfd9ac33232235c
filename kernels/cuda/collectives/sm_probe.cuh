// Finds out whether work on the collective stream needs an SM.
#pragma once

#include <functional>

// Holds every SM, calls `queue`, and returns whether the collective stream ran dry before they were let go. Work that
// needs an SM costs two seconds, and has finished too on return.
bool ends_without_sms(const std::function<void()> &queue);
