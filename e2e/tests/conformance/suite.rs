//! Registers each test case once for each broker that it applies to.

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use e2e::fixtures::{self, BrokerKind, BrokerOptions, SharedFixture, Test, TestBroker};
use e2e::harness::TestContext;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::sync::Mutex;

/// Each wait has its own timeout. This one must allow for a slow machine and for waiting on a broker lock.
const TEST_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Clone, Copy)]
pub struct TestCase {
    pub module: &'static str,
    pub name: &'static str,
    pub test: fn(TestContext) -> LocalBoxFuture<'static, Result<()>>,
}

/// Lists functions of the calling module, each of type `async fn(TestContext) -> Result<()>`, as [`TestCase`]s.
macro_rules! test_cases {
    ($($test:ident),* $(,)?) => {
        &[$($crate::suite::TestCase {
            module: module_path!(),
            name: stringify!($test),
            test: |context| Box::pin($test(context)),
        }),*]
    };
}
pub(crate) use test_cases;

#[derive(Default)]
pub struct Suite {
    shared: Vec<Test>,
    disruptive: Vec<Test>,
}

impl Suite {
    pub fn add_for_all_brokers(&mut self, test_cases: &[TestCase]) {
        self.add_for_brokers(&BrokerKind::ALL, test_cases);
    }

    pub fn add_for_brokers(&mut self, broker_kinds: &[BrokerKind], test_cases: &[TestCase]) {
        for (test_case, kind) in combine_with_brokers(test_cases, broker_kinds) {
            let test = move || async move { test_case.run(TestBroker::get_shared(kind).await?).await };
            self.shared
                .push(Test::new(test_case.format_name(kind), test).with_timeout(TEST_TIMEOUT));
        }
    }

    /// Adds tests that stop their broker or raise an alarm on it. They run one at a time on a second broker of each
    /// type.
    pub fn add_disruptive(&mut self, broker_kinds: &[BrokerKind], test_cases: &[TestCase]) {
        static BROKERS: [SharedFixture<TestBroker>; 3] = [const { SharedFixture::new() }; 3];
        static BROKER_LOCKS: [Mutex<()>; 3] = [const { Mutex::const_new(()) }; 3];
        for (test_case, kind) in combine_with_brokers(test_cases, broker_kinds) {
            let test = move || async move {
                let _broker_guard = BROKER_LOCKS[kind as usize].lock().await;
                let broker = BROKERS[kind as usize]
                    .get_or_start(|| TestBroker::start_with(kind, get_disruptive_broker_options(kind)))
                    .await?;
                // The previous test may have failed while the broker was stopped.
                if !broker.is_running() {
                    broker.start_process().await?;
                }
                test_case.run(broker).await
            };
            self.disruptive
                .push(Test::new(test_case.format_name(kind), test).with_timeout(TEST_TIMEOUT));
        }
    }

    /// Runs all tests. The disruptive ones are interleaved with the others, so that few threads wait for a broker
    /// lock.
    pub fn run(self) -> ExitCode {
        let gap = self.shared.len() / (self.disruptive.len() + 1);
        let mut tests = self.shared;
        for (index, test) in self.disruptive.into_iter().enumerate() {
            tests.insert(index * (gap + 1), test);
        }
        fixtures::run_tests(tests)
    }
}

/// The second RabbitMQ also has the low limits that some tests need, which avoids starting a third.
fn get_disruptive_broker_options(kind: BrokerKind) -> BrokerOptions {
    if kind != BrokerKind::RabbitMq {
        return BrokerOptions::default();
    }
    let settings = vec!["consumer_timeout = 1000".to_owned()];
    BrokerOptions {
        session_max: Some(4),
        settings,
        ..BrokerOptions::default()
    }
}

fn combine_with_brokers(
    test_cases: &[TestCase],
    broker_kinds: &[BrokerKind],
) -> impl Iterator<Item = (TestCase, BrokerKind)> {
    test_cases
        .iter()
        .flat_map(move |test_case| broker_kinds.iter().map(|kind| (*test_case, *kind)))
}

impl TestCase {
    fn format_name(self, kind: BrokerKind) -> String {
        format!(
            "{kind}::{}::{}",
            self.module.trim_start_matches("conformance::"),
            self.name
        )
    }

    /// Runs the test. An error includes the logs of the context's processes.
    async fn run(self, broker: Arc<TestBroker>) -> Result<()> {
        let context = TestContext::new(broker)?;
        let result = AssertUnwindSafe((self.test)(context.clone()))
            .catch_unwind()
            .await
            .unwrap_or_else(|panic| {
                let text = panic
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or(panic.downcast_ref().copied());
                Err(anyhow!("{}", text.unwrap_or("panicked")))
            });
        result
            .and_then(|()| context.ensure_no_panic())
            .map_err(|error| anyhow!("{error:#}\n{}", context.format_logs()))
    }
}
