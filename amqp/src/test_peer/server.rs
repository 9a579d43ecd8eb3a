//! The task that serves one connection of a test peer: the handshake, then frames in both directions.

use std::io;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use fe2o3_amqp_types::performatives::{ChannelMax, Open};
use fe2o3_amqp_types::sasl::{SaslCode, SaslMechanisms, SaslOutcome};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::interval;

use super::state::PeerState;
use crate::connector::handshake::{AMQP_HEADER, SASL_HEADER, create_open_frame};
use crate::driver::IDLE_TIMEOUT;
use crate::frame::{self, Frame, WriteBuffer};
use crate::link::to_symbol_array;

const STREAM_BUFFER_BYTES: usize = 256 * 1024;

/// Spawns the task of a new connection, and returns the client's end of its stream.
pub fn accept_connection(state: Arc<Mutex<PeerState>>) -> DuplexStream {
    let (client_stream, stream) = duplex(STREAM_BUFFER_BYTES);
    let (frame_sender, frame_receiver) = unbounded_channel();
    let connection_index = state.lock().add_connection(frame_sender);
    let mut server = Server {
        state,
        connection_index,
        stream,
        input: BytesMut::new(),
    };
    tokio::spawn(async move {
        // An I/O error only means that the client has dropped its end.
        let _ = server.run(frame_receiver).await;
        let mut state = server.state.lock();
        state.drop_connection(connection_index);
        state.dispatch_messages();
    });
    client_stream
}

struct Server {
    state: Arc<Mutex<PeerState>>,
    connection_index: usize,
    stream: DuplexStream,
    input: BytesMut,
}

impl Server {
    async fn run(&mut self, mut frame_receiver: UnboundedReceiver<Vec<u8>>) -> io::Result<()> {
        self.run_handshake().await?;
        let mut heartbeats = interval(IDLE_TIMEOUT / 2);
        loop {
            while let Some(frame) = Frame::parse(&self.input).expect("the client sends valid frames") {
                self.state.lock().on_frame(self.connection_index, &frame);
                self.input.advance(frame.length);
            }
            tokio::select! {
                biased;
                frame = frame_receiver.recv() => match frame {
                    Some(frame) => self.stream.write_all(&frame).await?,
                    None => return Ok(()),
                },
                result = self.read_input() => result?,
                _ = heartbeats.tick() => self.send_heartbeat().await?,
            }
        }
    }

    /// Accepts any credentials. The client's open frame stays in `input`.
    async fn run_handshake(&mut self) -> io::Result<()> {
        let behavior = self.state.lock().behavior.clone();
        let mechanisms = SaslMechanisms {
            sasl_server_mechanisms: vec!["PLAIN".into(), "ANONYMOUS".into()].into(),
        };
        let open = Open {
            channel_max: ChannelMax(behavior.max_sessions - 1),
            offered_capabilities: to_symbol_array(&behavior.offered_capabilities),
            ..create_open_frame("test-peer".to_owned(), "localhost".to_owned())
        };
        let mut output = WriteBuffer::default();
        output.write_bytes(SASL_HEADER);
        output.write_sasl_frame(&mechanisms);
        output.write_sasl_frame(&SaslOutcome {
            code: SaslCode::Ok,
            additional_data: None,
        });
        output.write_bytes(AMQP_HEADER);
        output.write_frame(0, &open);
        self.stream.write_all(&output.take_bytes()).await?;

        self.skip_input(SASL_HEADER.len()).await?;
        let sasl_init_length = loop {
            match Frame::parse(&self.input).expect("the client sends valid frames") {
                Some(frame) => break frame.length,
                None => self.read_input().await?,
            }
        };
        self.skip_input(sasl_init_length + AMQP_HEADER.len()).await
    }

    async fn skip_input(&mut self, byte_count: usize) -> io::Result<()> {
        while self.input.len() < byte_count {
            self.read_input().await?;
        }
        self.input.advance(byte_count);
        Ok(())
    }

    async fn read_input(&mut self) -> io::Result<()> {
        self.input.reserve(frame::MAX_FRAME_BYTES);
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }

    async fn send_heartbeat(&mut self) -> io::Result<()> {
        let mut output = WriteBuffer::default();
        if self.state.lock().behavior.sends_heartbeats {
            output.write_heartbeat();
        }
        self.stream.write_all(&output.take_bytes()).await
    }
}
