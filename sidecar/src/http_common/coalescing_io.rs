//! A socket wrapper that copies a small vectored write, such as a head and a body, into one buffer. A plain
//! write is faster in the kernel.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

/// Hyper's own flattening has no size limit, and would also copy the largest bodies.
const MAX_COALESCED_BYTES: usize = 2048;

/// Adapts a Tokio socket to hyper, and coalesces vectored writes of up to [`MAX_COALESCED_BYTES`].
pub struct CoalescingIo<S>(TokioIo<S>);

impl<S> CoalescingIo<S> {
    pub fn new(socket: S) -> Self {
        Self(TokioIo::new(socket))
    }
}

impl<S: AsyncRead + Unpin> Read for CoalescingIo<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, cursor: ReadBufCursor) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, cursor)
    }
}

impl<S: AsyncWrite + Unpin> Write for CoalescingIo<S> {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<Result<usize>> {
        if slices.iter().map(|slice| slice.len()).sum::<usize>() > MAX_COALESCED_BYTES {
            return Pin::new(&mut self.0).poll_write_vectored(cx, slices);
        }
        let mut buffer = [0; MAX_COALESCED_BYTES];
        let length = std::io::Write::write_vectored(&mut &mut buffer[..], slices)?;
        self.poll_write(cx, &buffer[..length])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
