//! Registers each test case once for each broker that it applies to.

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use e2e::fixtures::{self, BrokerKind, SharedFixture, Test, TestBroker};
use futures::FutureExt;
use tokio::sync::Mutex;

use crate::context::OperatorTestContext;

#[derive(Clone, Copy)]
pub struct TestCase {
    pub path: &'static str,
    pub test: fn(&OperatorTestContext) -> futures::future::LocalBoxFuture<'_, Result<()>>,
}

/// Lists functions of the calling module, each of type `async fn(&OperatorTestContext) -> Result<()>`, as
/// [`TestCase`]s.
macro_rules! test_cases {
    ($($test:ident),* $(,)?) => {
        &[$($crate::suite::TestCase {
            path: concat!(module_path!(), "::", stringify!($test)),
            test: |context| Box::pin($test(context)),
        }),*]
    };
}
pub(crate) use test_cases;

#[derive(Default)]
pub struct Suite {
    shared: Vec<Test>,
    exclusive: Vec<Test>,
}

impl Suite {
    /// Adds a test that does not use an `OperatorTestContext`.
    pub fn add_standalone(&mut self, test: Test) {
        self.shared.push(test);
    }

    pub fn add_for_brokers(&mut self, broker_kinds: &[BrokerKind], test_cases: &[TestCase]) {
        for (test_case, kind) in combine_with_brokers(test_cases, broker_kinds) {
            let test = move || async move { test_case.run(TestBroker::get_shared(kind).await?).await };
            self.shared.push(Test::new(test_case.format_name(kind), test));
        }
    }

    /// Adds tests that stop their broker or inspect all its objects. They run one at a time on a second broker of
    /// each type.
    pub fn add_exclusive(&mut self, broker_kinds: &[BrokerKind], test_cases: &[TestCase]) {
        static BROKERS: [(Mutex<()>, SharedFixture<TestBroker>); 3] =
            [const { (Mutex::const_new(()), SharedFixture::new()) }; 3];
        for (test_case, kind) in combine_with_brokers(test_cases, broker_kinds) {
            let test = move || async move {
                let (lock, broker) = &BROKERS[kind as usize];
                let _guard = lock.lock().await;
                let broker = broker.get_or_start(|| TestBroker::start(kind)).await?;
                if !broker.is_running() {
                    broker.start_process().await?;
                }
                test_case.run(broker).await
            };
            self.exclusive.push(Test::new(test_case.format_name(kind), test));
        }
    }

    /// Runs all tests. The exclusive ones start early and at intervals, so that few threads wait for a broker lock.
    pub fn run(mut self) -> ExitCode {
        let step = 1 + self.shared.len() / (2 * self.exclusive.len() + 1);
        for (index, test) in self.exclusive.into_iter().enumerate() {
            self.shared.insert(index * step, test);
        }
        fixtures::run_tests(self.shared)
    }
}

fn combine_with_brokers(test_cases: &[TestCase], broker_kinds: &[BrokerKind]) -> Vec<(TestCase, BrokerKind)> {
    test_cases
        .iter()
        .flat_map(|test_case| broker_kinds.iter().map(|kind| (*test_case, *kind)))
        .collect()
}

impl TestCase {
    fn format_name(self, kind: BrokerKind) -> String {
        self.path.replacen("operator", kind.name(), 1)
    }

    /// Runs the test. An error includes the operator's log.
    async fn run(self, broker: Arc<TestBroker>) -> Result<()> {
        let context = OperatorTestContext::new(broker).await?;
        let result = AssertUnwindSafe((self.test)(&context)).catch_unwind().await;
        let result = result.unwrap_or_else(|panic| {
            Err(anyhow!(
                "{}",
                panic
                    .downcast_ref::<String>()
                    .map_or("the test panicked", String::as_str)
            ))
        });
        result.map_err(|error| {
            anyhow!(
                "{error:#}\nThe operator's log:\n{}",
                context.operator().read_log_tail()
            )
        })
    }
}
