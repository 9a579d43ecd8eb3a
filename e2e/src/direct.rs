//! A `fe2o3-amqp` client tuned for throughput. It is the benchmark's baseline, and drains queues that are too long
//! for the Python client.

use anyhow::Result;
use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::link::delivery::Delivery;
use fe2o3_amqp::link::receiver::CreditMode;
use fe2o3_amqp::sasl_profile::SaslProfile;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::messaging::{Body, Source, Target};
use fe2o3_amqp::types::primitives::{Symbol, Value};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use futures::FutureExt;
use queueside_config::Terminus;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::fixtures::TestBroker;

const BUFFER_BYTES: usize = 256 * 1024;
/// The link credit that a receiver maintains.
pub const CREDIT: u32 = 1000;

pub type ReceivedDelivery = Delivery<Body<Value>>;

/// A connection with the administrator's credentials and one session.
pub struct DirectClient {
    pub session: SessionHandle<()>,
    connection: ConnectionHandle<()>,
}

impl DirectClient {
    pub async fn connect(broker: &TestBroker) -> Result<Self> {
        Self::from_socket(TcpStream::connect(broker.amqp_addr()).await?, broker).await
    }

    pub async fn from_socket(socket: TcpStream, broker: &TestBroker) -> Result<Self> {
        socket.set_nodelay(true)?;
        let (incoming, mut outgoing) = socket.into_split();
        // The library flushes after every frame. The pipe coalesces frames that are ready at the same time into one
        // write.
        let (frames, pipe) = tokio::io::duplex(BUFFER_BYTES);
        tokio::spawn(async move {
            tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, pipe), &mut outgoing).await?;
            outgoing.shutdown().await
        });
        let admin = broker.admin_credentials();
        let mut connection = Connection::builder()
            .container_id(generate_unique_name())
            .sasl_profile(SaslProfile::Plain {
                username: admin.username,
                password: admin.password.0,
            })
            .open_with_stream(tokio::io::join(
                BufReader::with_capacity(BUFFER_BYTES, incoming),
                frames,
            ))
            .await?;
        Ok(Self {
            session: Session::begin(&mut connection).await?,
            connection,
        })
    }

    /// Attaches a sender to `terminus`. With an empty address, each message is routed by its `to` field.
    pub async fn attach_sender(&mut self, terminus: &Terminus) -> Result<Sender> {
        let target = Target {
            address: get_address(terminus),
            capabilities: get_capabilities(terminus),
            ..Target::default()
        };
        let link = Sender::builder()
            .name(generate_unique_name())
            .target(target)
            .verify_incoming_target(false);
        Ok(link.attach(&mut self.session).await?)
    }

    /// Attaches a receiver to `terminus`. An empty address requests a temporary queue.
    pub async fn attach_receiver(&mut self, terminus: &Terminus) -> Result<Receiver> {
        self.attach_receiver_with(build_source(terminus), CreditMode::Auto(CREDIT))
            .await
    }

    pub async fn attach_receiver_with(&mut self, source: Source, credit: CreditMode) -> Result<Receiver> {
        let link = Receiver::builder()
            .name(generate_unique_name())
            .source(source)
            .credit_mode(credit);
        Ok(link
            .auto_accept(false)
            .verify_incoming_source(false)
            .attach(&mut self.session)
            .await?)
    }

    /// Closes the connection after the broker has processed all written frames.
    pub async fn close(mut self) -> Result<()> {
        self.session.end().await?;
        Ok(self.connection.close().await?)
    }
}

/// Waits for a message, also receives those that are already buffered, and accepts them all in one frame.
pub async fn receive_available(receiver: &mut Receiver) -> Result<Vec<ReceivedDelivery>> {
    let mut deliveries = vec![receiver.recv().await?];
    while let Some(delivery) = receiver.recv().now_or_never() {
        deliveries.push(delivery?);
    }
    receiver.accept_all(&deliveries).await?;
    Ok(deliveries)
}

pub fn build_source(terminus: &Terminus) -> Source {
    Source {
        address: get_address(terminus),
        dynamic: terminus.address.is_empty(),
        capabilities: get_capabilities(terminus),
        ..Source::default()
    }
}

fn get_address(terminus: &Terminus) -> Option<String> {
    Some(terminus.address.clone()).filter(|address| !address.is_empty())
}

fn get_capabilities<T: From<Vec<Symbol>>>(terminus: &Terminus) -> Option<T> {
    let symbols: Vec<_> = terminus
        .capabilities
        .iter()
        .map(|name| Symbol::from(name.as_str()))
        .collect();
    (!symbols.is_empty()).then(|| symbols.into())
}

fn generate_unique_name() -> String {
    uuid::Uuid::new_v4().to_string()
}
