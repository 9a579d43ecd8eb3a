//! The fault types, and how each is injected and cleared.

use std::future::ready;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use e2e::fixtures::TestBroker;
use e2e::harness::{ms, wait_until};
use e2e::proxy::Proxy;
use fastrand::Rng;
use tokio::time::sleep;

use super::app::{AppInstance, AppState};
use super::system::{RESTARTABLE_INDEX, SystemUnderTest};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Disconnect,
    DisconnectBeforeTransfer,
    DisconnectBeforeConfirm,
    Stall,
    /// Data is discarded briefly, and then the sockets are closed.
    BlackHole,
    /// Data is discarded until the sidecars' read timeout expires.
    Silence,
    /// All URLs except one reject connections.
    FailOver,
    KillBroker,
    RestartBroker,
    SuspendBroker,
    KillSidecar,
    RestartSidecar,
    SuspendSidecar,
    KillApp,
    SuspendApp,
    FillQueue,
    Reload,
}

use Fault::*;

/// Each fault's relative frequency in a long run. Faults that take many seconds are rarer.
const WEIGHTS: [(Fault, usize); 17] = [
    (Disconnect, 4),
    (DisconnectBeforeTransfer, 3),
    (DisconnectBeforeConfirm, 4),
    (Stall, 3),
    (BlackHole, 4),
    (Silence, 1),
    (FailOver, 4),
    (KillBroker, 2),
    (RestartBroker, 1),
    (SuspendBroker, 3),
    (KillSidecar, 4),
    (RestartSidecar, 3),
    (SuspendSidecar, 3),
    (KillApp, 3),
    (SuspendApp, 2),
    (FillQueue, 2),
    (Reload, 4),
];

impl Fault {
    pub fn iter_all() -> impl Iterator<Item = Self> + Clone {
        WEIGHTS.into_iter().map(|(fault, _)| fault)
    }

    pub fn iter_weighted() -> impl Iterator<Item = Self> + Clone {
        WEIGHTS
            .into_iter()
            .flat_map(|(fault, weight)| std::iter::repeat_n(fault, weight))
    }

    /// Brokers do not confirm acks, so an ack that the sidecar accepted is lost with its connection.
    pub fn can_lose_accepted_ack(self) -> bool {
        match self {
            Disconnect
            | DisconnectBeforeTransfer
            | DisconnectBeforeConfirm
            | BlackHole
            | Silence
            | FailOver => true,
            KillBroker | RestartBroker | KillSidecar => true,
            Stall | SuspendBroker | RestartSidecar | SuspendSidecar | KillApp | SuspendApp => false,
            FillQueue | Reload => false,
        }
    }

    /// Returns true if an ack that the application wrote may never be read by the sidecar.
    pub fn can_lose_unread_ack(self) -> bool {
        matches!(self, KillApp | RestartSidecar)
    }

    /// Injects the fault and clears it. The sidecars may not have recovered when this returns.
    pub async fn inject(self, system: &SystemUnderTest, app: &AppInstance, rng: &mut Rng) -> Result<()> {
        // These are drawn for every fault, so that a seed produces the same schedule on every machine.
        let duration = ms(rng.u64(100..1200));
        let node = &system.nodes[rng.usize(..system.nodes.len())];
        let working_url_index = rng.usize(..system.proxies.len());
        let sidecars = system.sidecars();
        let any_sidecar = &sidecars[rng.usize(..sidecars.len())];
        match self {
            Disconnect => system.proxies.iter().for_each(Proxy::disconnect_all),
            DisconnectBeforeTransfer => {
                inject_until_reconnected(system, Proxy::disconnect_before_next_transfer, 1).await?
            }
            DisconnectBeforeConfirm => {
                inject_until_reconnected(system, Proxy::disconnect_after_next_transfer, 1).await?
            }
            Silence => inject_until_reconnected(system, Proxy::blackhole_connections, sidecars.len()).await?,
            Stall => inject_for_duration(duration, system.proxies.iter(), Proxy::pause_traffic).await,
            BlackHole => {
                inject_for_duration(duration, system.proxies.iter(), Proxy::blackhole_connections).await
            }
            FailOver => {
                let other_proxies = system
                    .proxies
                    .iter()
                    .enumerate()
                    .filter(|(index, _)| *index != working_url_index);
                inject_for_duration(
                    duration,
                    other_proxies.map(|(_, proxy)| proxy),
                    Proxy::reject_connections,
                )
                .await;
            }
            KillBroker => {
                node.kill().await?;
                restart_after(node, duration).await?;
            }
            RestartBroker => {
                node.stop().await?;
                restart_after(node, duration).await?;
            }
            SuspendBroker => {
                node.suspend()?;
                sleep(duration).await;
                node.resume()?;
            }
            KillSidecar => {
                sidecars[RESTARTABLE_INDEX].kill().await?;
                system.restart_sidecar().await?;
            }
            RestartSidecar => {
                sidecars[RESTARTABLE_INDEX].stop().await?;
                system.restart_sidecar().await?;
            }
            SuspendSidecar => {
                any_sidecar.process.suspend()?;
                sleep(duration).await;
                any_sidecar.process.resume()?;
            }
            KillApp | SuspendApp => {
                app.set_state(if self == KillApp {
                    AppState::Stopped
                } else {
                    AppState::Suspended
                });
                sleep(duration).await;
                app.set_state(AppState::Running);
            }
            FillQueue => {
                let get_rejection_count = || ready(Ok(app.shared.queue_full_count.load(Relaxed)));
                let initial_count = get_rejection_count().await?;
                app.shared.pause_bounded_consumer.store(true, Relaxed);
                wait_until(get_rejection_count, |count| *count > initial_count).await?;
                sleep(duration).await;
                app.shared.pause_bounded_consumer.store(false, Relaxed);
            }
            // The value always increases, because a sidecar that missed the previous change would not detect a change
            // back.
            Reload => {
                any_sidecar
                    .reconfigure(|config| config.pool.publish_window += 1)
                    .await?
            }
        }
        system.proxies.iter().for_each(Proxy::clear_faults);
        Ok(())
    }
}

async fn inject_for_duration<'a>(
    duration: Duration,
    proxies: impl Iterator<Item = &'a Proxy>,
    fault: fn(&Proxy),
) {
    proxies.for_each(fault);
    sleep(duration).await;
}

/// Injects `fault` and waits until the sidecars have opened `connection_count` new connections.
async fn inject_until_reconnected(
    system: &SystemUnderTest,
    fault: fn(&Proxy),
    connection_count: usize,
) -> Result<()> {
    let count_attempts = || {
        ready(Ok(system
            .proxies
            .iter()
            .map(|proxy| proxy.get_connection_times().len())
            .sum::<usize>()))
    };
    let initial_count = count_attempts().await?;
    system.proxies.iter().for_each(fault);
    wait_until(count_attempts, |count| *count >= initial_count + connection_count).await?;
    Ok(())
}

async fn restart_after(node: &TestBroker, delay: Duration) -> Result<()> {
    sleep(delay).await;
    node.start_process().await
}
