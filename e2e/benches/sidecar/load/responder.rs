//! The responder for all request benchmarks: an AMQP client that echoes each request.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use e2e::direct::{DirectClient, receive_available};
use e2e::fixtures::TestBroker;
use fe2o3_amqp::Sendable;
use fe2o3_amqp::types::messaging::{Message, Properties};
use queueside_config::Terminus;
use tokio::sync::oneshot;

/// Runs on its own thread, so that its CPU time is not attributed to the direct client.
pub struct Responder {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<Result<()>>,
    reply_count: Arc<AtomicU64>,
}

impl Responder {
    pub fn start(broker: Arc<TestBroker>, queue: Terminus) -> Self {
        let (stop, stopped) = oneshot::channel();
        let reply_count = Arc::new(AtomicU64::new(0));
        let count = reply_count.clone();
        let thread = thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?
                .block_on(async {
                    let mut direct = DirectClient::connect(&broker).await?;
                    tokio::select! {
                        result = run_responder(&mut direct, &queue, &count) => result,
                        _ = stopped => direct.close().await,
                    }
                })
        });
        Self {
            stop,
            thread,
            reply_count,
        }
    }

    /// Stops the responder and returns the number of replies that it sent.
    pub fn stop(self) -> Result<u64> {
        drop(self.stop);
        self.thread
            .join()
            .map_err(|_| anyhow!("the responder panicked"))?
            .context("in the responder")?;
        Ok(self.reply_count.load(Ordering::Relaxed))
    }
}

async fn run_responder(direct: &mut DirectClient, queue: &Terminus, reply_count: &AtomicU64) -> Result<()> {
    let mut replies = direct.attach_sender(&Terminus::default()).await?;
    let mut requests = direct.attach_receiver(queue).await?;
    loop {
        for request in receive_available(&mut requests).await? {
            let Message { properties, body, .. } = request.into_message();
            let request_properties = properties.context("a request has no reply-to")?;
            let correlation_id = request_properties
                .correlation_id
                .or(request_properties.message_id);
            let properties = Properties {
                to: request_properties.reply_to,
                correlation_id,
                ..Properties::default()
            };
            let reply = Message::builder().properties(properties).body(body).build();
            reply_count.fetch_add(1, Ordering::Relaxed);
            replies
                .send(Sendable::builder().message(reply).settled(true).build())
                .await?;
        }
    }
}
