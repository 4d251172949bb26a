//! Applies what workers say about the facts that they have pulled, and ends the loans of workers that
//! say nothing. The answers that arrive during one save of the progress share the next.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::{
    attempts::Attempt,
    progress::{Answer, Blame, FactId, Failure, LoanId, Refused},
    pull::{Change, Ended},
    subscriber::{PullState, Subscriber},
};
use crate::{
    event::Seq,
    storage::{Result, SaveOutcome, StoreError},
};

pub(super) enum Request {
    Extend,
    /// Without `seqs`, the verdict is for all facts that the loan still has.
    Settle {
        seqs: Option<Vec<Seq>>,
        verdict: Verdict,
    },
}

pub(super) enum Verdict {
    Done,
    Failed(Failure),
    /// The facts come again after this time. The text is what the worker has said about that.
    Delayed(Duration, Option<String>),
}

/// The facts whose dead letters are stored. A try that has lost its save must not store them again.
type Parked = BTreeSet<FactId>;
type Reply = Result<(), Refused>;

pub(super) struct WaitingAnswer {
    loan: LoanId,
    request: Request,
    reply: oneshot::Sender<Result<Reply>>,
}

impl Subscriber {
    pub async fn answer(&self, loan: LoanId, request: Request) -> Result<Reply> {
        let (reply, mut replied) = oneshot::channel();
        self.answers.lock().push(WaitingAnswer { loan, request, reply });
        let replied = tokio::select! {
            biased;
            replied = &mut replied => replied,
            mut state = self.pulling.lock() => {
                let waiting = std::mem::take(&mut *self.answers.lock());
                let replies = self.apply_answers(&waiting, &mut state).await;
                for (index, answer) in waiting.into_iter().enumerate() {
                    let _ = answer.reply.send(replies.as_ref().map(|all| all[index]).map_err(Clone::clone));
                }
                drop(state);
                replied.await
            }
        };
        replied.map_err(|_| StoreError::Unavailable("the save was interrupted".into()))?
    }

    async fn apply_answers(
        &self,
        waiting: &[WaitingAnswer],
        state: &mut Option<PullState>,
    ) -> Result<Vec<Reply>> {
        let mut parked = Parked::new();
        loop {
            let (mut change, mut replies) = (self.begin(state.take()).await?, Vec::new());
            for WaitingAnswer { loan, request, .. } in waiting {
                replies.push(change.apply(*loan, request, &mut parked).await?);
            }
            if change.commit(state).await? == SaveOutcome::Saved {
                self.changed.notify_waiters();
                return Ok(replies);
            }
        }
    }
}

impl Change<'_> {
    /// Fails the loans whose `ack_timeout` has passed. Only a pull does so, and until the next pull a
    /// late answer is still accepted.
    pub async fn expire_loans(&mut self, ack_timeout: Duration) -> Result<()> {
        let (expiries, now) = (self.state.progress.expiries(ack_timeout), Timestamp::now());
        let late: Vec<_> = expiries.filter(|(_, at)| *at <= now).map(|(loan, _)| loan).collect();
        for loan in late {
            let failure = Failure::new(Blame::AckTimeout, "no ack came within ack_timeout");
            self.end(loan, self.time_on_loan(loan), &Verdict::Failed(failure), &mut Parked::new())
                .await?;
            self.state.progress.note_answer(loan, false, now);
        }
        Ok(())
    }

    async fn apply(
        &mut self,
        loan: LoanId,
        request: &Request,
        parked: &mut Parked,
    ) -> Result<Reply> {
        let (progress, now) = (&mut self.state.progress, Timestamp::now());
        let Request::Settle { seqs, verdict } = request else {
            return Ok(progress.extend_loan(loan, now).inspect(|()| self.must_save = true));
        };
        let answer = if matches!(verdict, Verdict::Done) { Answer::Ack } else { Answer::Nack };
        match progress.split_off(loan, answer, seqs.as_deref()) {
            Ok(Some(part)) => self.end(part, self.time_on_loan(loan), verdict, parked).await?,
            // An open loan may have lost its last fact to a skip, and is then closed.
            Ok(None) if progress.pulled_at.contains_key(&loan) => self.must_save = true,
            unchanged => return Ok(unchanged.map(drop)),
        }
        self.state.progress.note_answer(loan, answer == Answer::Ack || seqs.is_some(), now);
        Ok(Ok(()))
    }

    fn time_on_loan(&self, loan: LoanId) -> Duration {
        let pulled_at = self.state.progress.pulled_at.get(&loan);
        pulled_at.map_or(Duration::ZERO, |at| Timestamp::now().duration_since(*at).unsigned_abs())
    }

    async fn end(
        &mut self,
        loan: LoanId,
        took: Duration,
        verdict: &Verdict,
        parked: &mut Parked,
    ) -> Result<()> {
        let (subscriber, progress, now) =
            (self.subscriber, &mut self.state.progress, Timestamp::now());
        let (ids, seqs): (Vec<_>, Vec<_>) = progress.lent(loan).into_iter().unzip();
        let failure = if let Verdict::Failed(failure) = verdict { Some(failure) } else { None };
        let mut attempt = Attempt::new(seqs, took, None, failure);
        if let Verdict::Delayed(_, quote) = verdict {
            (attempt.is_delayed, attempt.quote) = (true, quote.clone());
        }
        // The worker may quote a fact that has been erased since the pull.
        if attempt.quote.is_some() && !subscriber.source.are_unerased(&ids).await? {
            attempt.quote = None;
        }
        match verdict {
            Verdict::Done => {
                subscriber.source.forget(ids).await?;
                progress.finish(loan);
                progress.trouble.note_success(now);
            }
            Verdict::Delayed(delay, _) => {
                progress.delay(loan, now.checked_add(*delay).unwrap_or(now))
            }
            Verdict::Failed(failure) => {
                if let Some(parking) = progress.fail(loan, failure, subscriber.limits(), now) {
                    for id in ids.into_iter().filter(|id| parked.insert(*id)) {
                        subscriber.park(id, &parking, attempt.quote.as_deref()).await?;
                    }
                    progress.finish(loan);
                }
            }
        }
        self.ended.push(Ended { attempt, took, blame: failure.map(|failure| failure.blame) });
        self.must_save = true;
        Ok(())
    }
}
