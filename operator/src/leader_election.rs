//! Leader election on a Lease, so that only one replica at a time configures brokers.
//!
//! Every write carries the `resourceVersion` that was read, so two replicas cannot both acquire the Lease. Clocks
//! are never compared between replicas: a Lease has expired when this replica has observed it unchanged for
//! `LEASE_DURATION`. A leader that cannot renew stops after the shorter `RENEW_TIMEOUT`.

use std::time::Duration;

use anyhow::{Context, anyhow};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

const LEASE_DURATION: Duration = Duration::from_secs(30);
const RENEW_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

/// The command-line flags of leader election.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "leader")]
pub struct Options {
    /// Run the controllers only while holding this Lease, in the operator's own namespace.
    #[arg(long, env = "QUEUESIDE_LEASE", value_name = "NAME")]
    lease: Option<String>,
}

/// Acquires the Lease, runs `work` and releases the Lease. Without `--lease`, runs `work` immediately.
///
/// # Errors
/// Fails if `work` fails or the Lease is lost. The process must then exit.
pub async fn run_as_leader(
    client: Client,
    options: Options,
    stop: CancellationToken,
    work: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let leader_gauge = prometheus::register_int_gauge!(
        "queueside_operator_leader",
        "1 on the replica that runs the controllers."
    )?;
    let Some(lease_name) = options.lease else {
        leader_gauge.set(1);
        return work.await;
    };
    let host = std::env::var("HOSTNAME").unwrap_or_default();
    let mut election = Election {
        api: Api::default_namespaced(client),
        lease_name,
        identity: format!("{host}_{}", uuid::Uuid::new_v4()),
        last_observation: None,
        is_failing: false,
    };

    let Some(acquired_at) = stop.run_until_cancelled(election.acquire_lease()).await else {
        return Ok(());
    };
    info!(lease = election.lease_name, "leading");
    leader_gauge.set(1);
    let result = tokio::select! {
        result = work => result,
        error = election.renew_lease(acquired_at) => return Err(error),
    };
    leader_gauge.set(0);
    if let Err(error) = with_request_timeout(election.release_lease()).await {
        warn!(
            error = format!("{error:#}"),
            "cannot release the Lease; the next leader waits for it to expire"
        );
    }
    result
}

async fn with_request_timeout<T>(request: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    timeout(REQUEST_TIMEOUT, request).await?
}

/// The result of one attempt to acquire or renew the Lease.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AttemptResult {
    Held,
    HeldByOtherReplica,
    /// The request failed or conflicted with another write.
    Unknown,
}

struct LeaseObservation {
    spec: LeaseSpec,
    unchanged_since: Instant,
}

struct Election {
    api: Api<Lease>,
    lease_name: String,
    identity: String,
    last_observation: Option<LeaseObservation>,
    /// True if the last attempt failed. Only the first of consecutive failures is logged.
    is_failing: bool,
}

impl Election {
    /// Waits until this replica holds the Lease. Returns a time no later than the successful write.
    async fn acquire_lease(&mut self) -> Instant {
        loop {
            let started_at = Instant::now();
            if self.run_attempt().await == AttemptResult::Held {
                return started_at;
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Renews the Lease until it is lost, and returns the cause.
    async fn renew_lease(&mut self, mut renewed_at: Instant) -> anyhow::Error {
        loop {
            sleep(RETRY_INTERVAL).await;
            let started_at = Instant::now();
            match timeout_at(renewed_at + RENEW_TIMEOUT, self.run_attempt()).await {
                Ok(AttemptResult::Held) => renewed_at = started_at,
                Ok(AttemptResult::HeldByOtherReplica) => {
                    return anyhow!("another replica has acquired the Lease {}", self.lease_name);
                }
                Ok(AttemptResult::Unknown) => {}
                Err(_) => {
                    return anyhow!(
                        "could not renew the Lease {} for {RENEW_TIMEOUT:?}",
                        self.lease_name
                    );
                }
            }
        }
    }

    async fn run_attempt(&mut self) -> AttemptResult {
        let result = with_request_timeout(self.try_claim_lease()).await;
        if let Err(error) = &result
            && !self.is_failing
        {
            warn!(
                lease = self.lease_name,
                error = format!("{error:#}"),
                "cannot read or write the Lease"
            );
        }
        self.is_failing = result.is_err();
        result.unwrap_or(AttemptResult::Unknown)
    }

    async fn try_claim_lease(&mut self) -> anyhow::Result<AttemptResult> {
        let lease = self.api.get_opt(&self.lease_name).await?;
        let spec = lease
            .as_ref()
            .and_then(|lease| lease.spec.clone())
            .unwrap_or_default();
        let unchanged_since = match &self.last_observation {
            Some(observation) if observation.spec == spec => observation.unchanged_since,
            _ => Instant::now(),
        };
        self.last_observation = Some(LeaseObservation {
            spec: spec.clone(),
            unchanged_since,
        });
        let Some(claim) = build_claim(&spec, unchanged_since.elapsed(), &self.identity, Timestamp::now())
        else {
            return Ok(AttemptResult::HeldByOtherReplica);
        };
        let write_result = match lease {
            Some(lease) => self.replace_lease(lease.metadata, claim).await,
            None => {
                let metadata = ObjectMeta {
                    name: Some(self.lease_name.clone()),
                    ..ObjectMeta::default()
                };
                self.api
                    .create(
                        &PostParams::default(),
                        &Lease {
                            metadata,
                            spec: Some(claim),
                        },
                    )
                    .await
            }
        };
        match write_result {
            Ok(_) => Ok(AttemptResult::Held),
            Err(kube::Error::Api(status)) if status.is_conflict() || status.is_already_exists() => {
                Ok(AttemptResult::Unknown)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn release_lease(&self) -> anyhow::Result<()> {
        let lease = self.api.get(&self.lease_name).await?;
        let spec = lease
            .spec
            .with_context(|| format!("the Lease {} has no spec", self.lease_name))?;
        if spec.holder_identity.as_ref() == Some(&self.identity) {
            self.replace_lease(
                lease.metadata,
                LeaseSpec {
                    holder_identity: None,
                    ..spec
                },
            )
            .await?;
        }
        Ok(())
    }

    async fn replace_lease(&self, metadata: ObjectMeta, spec: LeaseSpec) -> kube::Result<Lease> {
        self.api
            .replace(
                &self.lease_name,
                &PostParams::default(),
                &Lease {
                    metadata,
                    spec: Some(spec),
                },
            )
            .await
    }
}

/// Returns the spec with which `identity` acquires or renews the Lease, or `None` if another replica holds it.
fn build_claim(
    current: &LeaseSpec,
    unchanged_for: Duration,
    identity: &str,
    now: Timestamp,
) -> Option<LeaseSpec> {
    let renewed = LeaseSpec {
        renew_time: Some(MicroTime(now)),
        ..current.clone()
    };
    match current.holder_identity.as_deref().unwrap_or_default() {
        holder if holder == identity => Some(renewed),
        holder if holder.is_empty() || unchanged_for >= LEASE_DURATION => Some(LeaseSpec {
            holder_identity: Some(identity.to_owned()),
            acquire_time: Some(MicroTime(now)),
            lease_duration_seconds: LEASE_DURATION.as_secs().try_into().ok(),
            lease_transitions: Some(
                current
                    .lease_transitions
                    .map_or(0, |count| count.saturating_add(1)),
            ),
            ..renewed
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_held_lease(identity: &str) -> LeaseSpec {
        build_claim(
            &LeaseSpec::default(),
            Duration::ZERO,
            identity,
            Timestamp::UNIX_EPOCH,
        )
        .unwrap()
    }

    #[test]
    fn recently_changed_lease_is_not_claimed_despite_old_renew_time() {
        assert_eq!(
            build_claim(
                &create_held_lease("a"),
                RENEW_TIMEOUT + RETRY_INTERVAL,
                "b",
                Timestamp::now()
            ),
            None
        );
    }

    #[test]
    fn lease_unchanged_for_lease_duration_is_claimed() {
        let claim = build_claim(&create_held_lease("a"), LEASE_DURATION, "b", Timestamp::now()).unwrap();
        assert_eq!(
            (claim.holder_identity.as_deref(), claim.lease_transitions),
            (Some("b"), Some(1))
        );
    }

    #[test]
    fn renewal_by_holder_changes_only_renew_time() {
        let now = Timestamp::now();
        let renewed = build_claim(&create_held_lease("a"), Duration::ZERO, "a", now);
        assert_eq!(
            renewed,
            Some(LeaseSpec {
                renew_time: Some(MicroTime(now)),
                ..create_held_lease("a")
            })
        );
    }
}
