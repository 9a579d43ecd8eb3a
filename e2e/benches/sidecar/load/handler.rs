//! The application's push handler. Unlike the tests' handler, it records only counts and times.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;

use crate::recorder::Recorder;

pub const PATH: &str = "/messages";
pub const SLOW_HANDLER_DELAY: Duration = Duration::from_millis(50);
/// The window over which a slow handler's rate is measured.
const RATE_WINDOW: Duration = Duration::from_millis(250);

pub struct Handler {
    recorder: RefCell<Option<Rc<Recorder>>>,
    is_slow: bool,
    slow_finishes: RefCell<Vec<Instant>>,
}

impl Handler {
    /// Serves requests until the returned tasks are dropped.
    pub fn serve(mut listener: impl axum::serve::Listener, is_slow: bool) -> (Rc<Self>, JoinSet<()>) {
        let handler = Rc::new(Self {
            recorder: RefCell::default(),
            is_slow,
            slow_finishes: RefCell::default(),
        });
        let mut tasks = JoinSet::new();
        let shared = handler.clone();
        tasks.spawn_local(async move {
            let mut connections = JoinSet::new();
            loop {
                let (stream, _) = listener.accept().await;
                let handler = shared.clone();
                let service = service_fn(move |request| handler.clone().handle(request));
                connections
                    .spawn_local(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        (handler, tasks)
    }

    /// Sets the recorder. It is created later than the handler, because it needs the process, which needs the
    /// handler's address.
    pub fn set_recorder(&self, recorder: &Rc<Recorder>) {
        self.recorder.replace(Some(recorder.clone()));
    }

    async fn handle(
        self: Rc<Self>,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<Empty<Bytes>>> {
        // Dapr first requests the application's configuration.
        if request.uri().path() != PATH {
            return Ok(http::Response::builder().status(404).body(Empty::new())?);
        }
        request.into_body().collect().await?;
        if self.is_slow {
            tokio::time::sleep(SLOW_HANDLER_DELAY).await;
            self.slow_finishes.borrow_mut().push(Instant::now());
        }
        if let Some(recorder) = &*self.recorder.borrow() {
            recorder.record(1, None);
        }
        Ok(http::Response::new(Empty::new()))
    }

    /// Returns the end of the first window in which requests finished at 90% of the rate that `concurrency` allows.
    pub fn find_ramp_up_end(&self, concurrency: usize) -> Option<Instant> {
        let required_count =
            (0.9 * concurrency as f64 * RATE_WINDOW.div_duration_f64(SLOW_HANDLER_DELAY)).ceil() as usize;
        let finishes = self.slow_finishes.borrow();
        finishes
            .windows(required_count)
            .find(|window| window[required_count - 1] - window[0] <= RATE_WINDOW)
            .map(|window| window[required_count - 1])
    }
}
