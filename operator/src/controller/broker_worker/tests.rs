//! The scheduling rules of a worker, on a clock that the tests advance.

use futures::future::BoxFuture;
use queueside_crds::error::Reason;
use queueside_crds::spec::BrokerType;

use super::*;
use crate::provision::desired::DesiredState;
use crate::provision::{ImportListing, Mode, ProvisionReport};

const RESYNC_INTERVAL: Duration = Duration::from_secs(15);

/// A worker only hands its provisioner on, so these tests never call it.
struct UnusedProvisioner;

impl Provisioner for UnusedProvisioner {
    fn provision(&self, _: DesiredState, _: Mode) -> BoxFuture<'_, Result<ProvisionReport, ResourceError>> {
        unreachable!()
    }

    fn list_importable(&self) -> BoxFuture<'_, Result<ImportListing, ResourceError>> {
        unreachable!()
    }
}

fn configure(worker: &mut BrokerWorker, url: &str) {
    let management = ManagementConfig {
        broker_type: BrokerType::RabbitMQ,
        urls: vec![url.into()],
        credentials: Default::default(),
        tls: Default::default(),
        origin: None,
        virtual_host: "/".into(),
    };
    worker.configure(None, Ok(management), |_| Ok(Arc::new(UnusedProvisioner)));
}

fn build_key(index: usize) -> ObjectKey {
    ObjectKey::new(Kind::Queue, "shop", &format!("queue-{index:04}"))
}

fn build_worker(queue_count: usize) -> BrokerWorker {
    let mut worker = BrokerWorker::default();
    configure(&mut worker, "http://first");
    for index in 0..queue_count {
        worker.enqueue(&build_key(index));
    }
    worker
}

/// Runs the next batch successfully, and returns its kind and its number of keys.
fn complete_batch(worker: &mut BrokerWorker, now: Instant) -> Option<(BatchKind, usize)> {
    let batch = worker.poll_batch(now, |_| true)?;
    assert!(
        worker.poll_batch(now, |_| true).is_none(),
        "a second batch started"
    );
    worker.record_success(batch.kind, "4.2.5", now, RESYNC_INTERVAL);
    Some((batch.kind, batch.keys.len()))
}

/// Fails the next batch, and returns whether the failure is reported.
fn fail_batch(worker: &mut BrokerWorker, now: Instant) -> bool {
    worker.poll_batch(now, |_| true).expect("no batch is due");
    let error = ResourceError::new(Reason::BrokerUnreachable, "connection refused");
    worker.record_failure(&error, Duration::ZERO, now)
}

#[test]
fn broker_is_identified_before_backlog_is_provisioned_in_bounded_batches() {
    let now = Instant::now();
    let mut worker = build_worker(300);
    let batches = Vec::from_iter(std::iter::from_fn(|| complete_batch(&mut worker, now)));
    assert_eq!(
        batches,
        [
            (BatchKind::Identify, 0),
            (BatchKind::Changes, 250),
            (BatchKind::Changes, 50)
        ]
    );
    assert_eq!(worker.next_deadline(), Some(now + RESYNC_INTERVAL));
    assert_eq!(
        complete_batch(&mut worker, now + RESYNC_INTERVAL),
        Some((BatchKind::FullResync, 300))
    );
}

#[test]
fn outage_is_reported_once_and_backoff_grows_to_its_maximum() {
    let mut now = Instant::now();
    let mut worker = build_worker(1);
    let mut reports = Vec::new();
    let mut delays = Vec::new();
    for _ in 0..10 {
        reports.push(fail_batch(&mut worker, now));
        let deadline = worker.next_deadline().unwrap();
        assert!(
            worker
                .poll_batch(deadline - Duration::from_millis(1), |_| true)
                .is_none()
        );
        delays.push(deadline - now);
        now = deadline;
    }
    assert_eq!(reports[..3], [false, true, false]);
    assert!(delays[0] <= Duration::from_millis(500), "{delays:?}");
    assert!((MAX_BACKOFF / 2..=MAX_BACKOFF).contains(&delays[9]), "{delays:?}");
    assert!(worker.enqueue(&build_key(1)).is_some());
}

#[test]
fn failed_batch_is_repeated_by_full_resync_after_recovery() {
    let now = Instant::now();
    let mut worker = build_worker(3);
    complete_batch(&mut worker, now);
    fail_batch(&mut worker, now);
    let later = worker.next_deadline().unwrap();
    assert_eq!(complete_batch(&mut worker, later), Some((BatchKind::Identify, 0)));
    assert_eq!(
        complete_batch(&mut worker, later),
        Some((BatchKind::FullResync, 3))
    );
    assert!(worker.get_error().is_none());
}

#[test]
fn new_settings_cancel_running_batch_and_same_settings_do_not() {
    let now = Instant::now();
    let mut worker = build_worker(2);
    complete_batch(&mut worker, now);
    let batch = worker.poll_batch(now, |_| true).unwrap();
    configure(&mut worker, "http://first");
    assert!(!batch.cancellation.is_cancelled());
    configure(&mut worker, "http://second");
    assert!(batch.cancellation.is_cancelled());
    assert_eq!(complete_batch(&mut worker, now), Some((BatchKind::Identify, 0)));
    assert_eq!(complete_batch(&mut worker, now), Some((BatchKind::Changes, 2)));
}

#[test]
fn connection_outlives_its_secret_for_cleanup() {
    let mut worker = build_worker(1);
    let error = ResourceError::new(Reason::NotFound, "the Secret does not exist");
    worker.configure(None, Err(error.clone()), |_| unreachable!());
    assert_eq!(worker.get_error(), Some(&error));
    assert!(worker.enqueue(&build_key(0)).is_none());
    assert!(worker.has_work());
}
