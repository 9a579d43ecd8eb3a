//! Runs Apache Camel's HTTP-to-JMS routes, which use Artemis's own client.

use std::rc::Rc;
use std::time::Instant;

use anyhow::Result;
use e2e::fixtures::{JavaProgram, allocate_port};
use e2e::harness::TestContext;

use crate::case::{Case, Via};
use crate::load::http::Server;
use crate::load::http_api;
use crate::process_under_test::ProcessUnderTest;
use crate::recorder::Recorder;

/// A Camel process. It is reused across runs, because a JVM is slow until it has warmed up.
pub struct Camel {
    pub measured: ProcessUnderTest,
    port: u16,
}

impl Camel {
    pub async fn start(context: &TestContext, queue: &str, callers: usize) -> Result<Self> {
        let port = allocate_port()?;
        let admin = context.broker.admin_credentials();
        let replies = context.get_name_on_broker("camel-replies");
        context.broker.create_queue(&replies).await?;
        let mut java = JavaProgram::build("e2e/java/camel", &[]).await?.create_command();
        java.args([
            "-Xmx512m",
            "-XX:+UseParallelGC",
            "-Djava.net.preferIPv4Stack=true",
            "CamelBridge",
        ]);
        java.args([
            port.to_string(),
            context.broker.jms_url(),
            admin.username,
            admin.password.0,
        ]);
        java.args([context.get_name_on_broker(queue), replies, callers.to_string()]);
        let measured = ProcessUnderTest::wait_until_ready(
            context.spawn_process("camel", &mut java)?,
            Instant::now(),
            port,
            "/ready",
        )
        .await?;
        Ok(Self { measured, port })
    }

    pub async fn run_case(&self, case: Case, recorder: &Rc<Recorder>) -> Result<()> {
        let path = match case.via {
            Via::CamelExclusive => "/request-exclusive",
            _ if case.operation.is_request() => "/request-temporary",
            _ => "/send",
        };
        http_api::post_messages(case, &Server::Http1(self.port), vec![path.to_owned()], recorder).await
    }
}
