//! Ties the lifetime of a guard, such as a memory reservation, to a buffer.

use bytes::Bytes;

struct GuardedBuffer<B, G> {
    buffer: B,
    _guard: G,
}

impl<B: AsRef<[u8]>, G> AsRef<[u8]> for GuardedBuffer<B, G> {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_ref()
    }
}

/// Wraps `buffer` without copying it. `guard` is dropped with the last slice of the result.
pub fn bytes_with_guard(buffer: impl AsRef<[u8]> + Send + 'static, guard: impl Send + 'static) -> Bytes {
    Bytes::from_owner(GuardedBuffer {
        buffer,
        _guard: guard,
    })
}
