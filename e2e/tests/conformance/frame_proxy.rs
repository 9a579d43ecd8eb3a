//! A proxy that rewrites AMQP frames, to simulate broker faults that a test cannot trigger on demand.

use std::net::SocketAddr;
use std::sync::Arc;

use e2e::frames;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use crate::prelude::*;

type SharedEdit = Arc<Mutex<dyn FnMut(Vec<u8>) -> Vec<u8> + Send>>;

/// Starts the proxy and points the context's Broker at it. The sidecars receive what `edit` returns for each frame
/// from the broker.
pub async fn start_frame_proxy(
    context: &TestContext,
    edit: impl FnMut(Vec<u8>) -> Vec<u8> + Send + 'static,
) -> Result<()> {
    start_bidirectional_frame_proxy(context, std::convert::identity, edit).await
}

/// Like [`start_frame_proxy`], and also edits the frames from the sidecars.
pub async fn start_bidirectional_frame_proxy(
    context: &TestContext,
    edit_to_broker: impl FnMut(Vec<u8>) -> Vec<u8> + Send + 'static,
    edit_to_sidecar: impl FnMut(Vec<u8>) -> Vec<u8> + Send + 'static,
) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    context.edit_broker(json!({"urls": [format!("amqp://{}", listener.local_addr()?)]}));
    let broker = context.broker.amqp_addr();
    let edits: [SharedEdit; 2] = [
        Arc::new(Mutex::new(edit_to_broker)),
        Arc::new(Mutex::new(edit_to_sidecar)),
    ];
    tokio::spawn(async move {
        while let Ok((sidecar, _)) = listener.accept().await {
            tokio::spawn(proxy_connection(sidecar, broker, edits.clone()));
        }
    });
    Ok(())
}

async fn proxy_connection(
    sidecar: TcpStream,
    broker: SocketAddr,
    [edit_to_broker, edit_to_sidecar]: [SharedEdit; 2],
) -> Result<()> {
    let broker = TcpStream::connect(broker).await?;
    broker.set_nodelay(true)?;
    let (from_sidecar, to_sidecar) = sidecar.into_split();
    let (from_broker, to_broker) = broker.into_split();
    tokio::select! {
        result = forward_frames(from_sidecar, to_broker, edit_to_broker) => result,
        result = forward_frames(from_broker, to_sidecar, edit_to_sidecar) => result,
    }
}

async fn forward_frames(
    mut reader: OwnedReadHalf,
    mut writer: OwnedWriteHalf,
    edit: SharedEdit,
) -> Result<()> {
    loop {
        let start = reader.read_u32().await?.to_be_bytes();
        let mut frame = start.to_vec();
        frame.resize(frames::get_frame_length(start), 0);
        reader.read_exact(&mut frame[4..]).await?;
        let edited = edit.lock()(frame);
        writer.write_all(&edited).await?;
    }
}
