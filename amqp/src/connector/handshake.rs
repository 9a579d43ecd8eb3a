//! The frames that precede the engine: protocol headers, SASL and open.

use bytes::{Buf, BytesMut};
use fe2o3_amqp_types::performatives::{ChannelMax, MaxFrameSize, Open};
use fe2o3_amqp_types::primitives::{Array, Symbol, Value};
use fe2o3_amqp_types::sasl::{SaslCode, SaslInit, SaslMechanisms, SaslOutcome};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::driver::{IDLE_TIMEOUT, Transport};
use crate::error::{Error, ErrorKind};
use crate::frame::{ANNOUNCED_FRAME_BYTES, Frame, WriteBuffer};

pub const SASL_HEADER: &[u8; 8] = b"AMQP\x03\x01\x00\x00";
pub const AMQP_HEADER: &[u8; 8] = b"AMQP\x00\x01\x00\x00";

/// The credentials for SASL PLAIN.
#[derive(Clone)]
pub struct Credentials {
    /// The authentication identity.
    pub username: String,
    /// The password, in plain text.
    pub password: String,
}

pub fn create_open_frame(container_id: String, hostname: String) -> Open {
    let properties = [("product", "queueside"), ("version", env!("CARGO_PKG_VERSION"))]
        .map(|(name, value)| (Symbol::from(name), Value::from(value)));
    Open {
        container_id,
        hostname: Some(hostname),
        max_frame_size: MaxFrameSize(ANNOUNCED_FRAME_BYTES as u32),
        channel_max: ChannelMax(i16::MAX as u16),
        idle_time_out: Some(IDLE_TIMEOUT.as_millis() as u32),
        outgoing_locales: None,
        incoming_locales: None,
        offered_capabilities: None,
        desired_capabilities: Some(Array::from(vec![Symbol::from("ANONYMOUS-RELAY")])),
        properties: Some(properties.into_iter().collect()),
    }
}

/// A stream during the handshake. Buffered output is written before each read.
pub struct Handshake {
    stream: Box<dyn Transport>,
    input: BytesMut,
    output: WriteBuffer,
}

impl Handshake {
    pub fn new(stream: Box<dyn Transport>) -> Self {
        Self {
            stream,
            input: BytesMut::new(),
            output: WriteBuffer::default(),
        }
    }

    /// Returns the stream, and the input that was read past the last handshake frame.
    pub fn into_parts(self) -> (Box<dyn Transport>, BytesMut) {
        (self.stream, self.input)
    }

    pub async fn authenticate(
        &mut self,
        credentials: Option<&Credentials>,
        has_certificate: bool,
        hostname: &str,
    ) -> Result<(), Error> {
        self.output.write_bytes(SASL_HEADER);
        self.expect_header(SASL_HEADER).await?;
        let mechanisms = self
            .read_performative::<SaslMechanisms>()
            .await?
            .sasl_server_mechanisms;
        let is_offered = |mechanism: &str| mechanisms.iter().any(|name| name.as_str() == mechanism);
        let (mechanism, response) = match credentials {
            Some(Credentials { username, password }) => ("PLAIN", format!("\0{username}\0{password}")),
            None if has_certificate && is_offered("EXTERNAL") => ("EXTERNAL", String::new()),
            None => ("ANONYMOUS", String::new()),
        };
        if !is_offered(mechanism) {
            return Err(Error::new(
                ErrorKind::Unauthorized,
                format!("the broker does not offer SASL {mechanism}"),
            ));
        }
        self.output.write_sasl_frame(&SaslInit {
            mechanism: mechanism.into(),
            initial_response: Some(response.into_bytes().into()),
            hostname: Some(hostname.to_owned()),
        });
        match self.read_performative::<SaslOutcome>().await?.code {
            SaslCode::Ok => Ok(()),
            SaslCode::Auth => Err(Error::new(
                ErrorKind::Unauthorized,
                format!("the broker rejected the credentials (SASL {mechanism})"),
            )),
            code => Err(Error::connection_lost(format!(
                "authentication failed with a system error on the broker (SASL code {code:?})"
            ))),
        }
    }

    /// Sends `open`, and returns the peer's open frame.
    pub async fn exchange_open_frames(&mut self, open: &Open) -> Result<Open, Error> {
        self.output.write_bytes(AMQP_HEADER);
        self.output.write_frame(0, open);
        self.expect_header(AMQP_HEADER).await?;
        self.read_performative().await
    }

    async fn expect_header(&mut self, header: &[u8; 8]) -> Result<(), Error> {
        while self.input.len() < header.len() {
            self.flush_and_read().await?;
        }
        if self.input.split_to(header.len()) != header[..] {
            return Err(Error::connection_lost(
                "the peer does not support AMQP 1.0 with SASL; check the URL's scheme and port",
            ));
        }
        Ok(())
    }

    /// Reads the next frame that is not a heartbeat.
    async fn read_performative<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        loop {
            match Frame::parse(&self.input)? {
                None => self.flush_and_read().await?,
                Some(frame) if frame.body.is_empty() => self.input.advance(frame.length),
                Some(frame) => {
                    let performative = frame.parse_performative()?.deserialize()?;
                    self.input.advance(frame.length);
                    return Ok(performative);
                }
            }
        }
    }

    async fn flush_and_read(&mut self) -> Result<(), Error> {
        self.stream.write_all(&self.output.take_bytes()).await?;
        self.stream.flush().await?;
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(Error::connection_lost(
                "the broker closed the socket during the handshake",
            )),
            _ => Ok(()),
        }
    }
}
