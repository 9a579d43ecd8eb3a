//! Binds the listening sockets.

use std::fs::Permissions;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context as _, ensure};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixStream};

use crate::limits::{RECEIVE_BUFFER_BYTES, SEND_BUFFER_BYTES};

/// Binds `address` with a backlog of `backlog` connections.
pub fn bind_tcp(address: SocketAddr, backlog: u32) -> anyhow::Result<TcpListener> {
    let bind = || -> io::Result<TcpListener> {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
        socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
        socket.bind(address)?;
        socket.listen(backlog)
    };
    bind().with_context(|| format!("cannot listen on {address}"))
}

/// Binds `path`. Replaces a stale socket file, but not one that accepts connections.
pub async fn bind_unix(path: &Path) -> anyhow::Result<UnixListener> {
    let bind = async {
        if std::fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket()) {
            ensure!(
                UnixStream::connect(path).await.is_err(),
                "another process is listening on it"
            );
            std::fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        // The application may run as any user. The permissions of the directory control access.
        std::fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(listener)
    };
    bind.await
        .with_context(|| format!("cannot listen on {}", path.display()))
}
