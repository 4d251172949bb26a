//! `/subscribers`.

mod deliveries;
mod manage;
mod receipts;
mod sample;
mod view;
mod workers;

use super::Subscribers;
use crate::http::Routes;

impl Subscribers {
    pub fn add_routes(routes: &mut Routes<'_>) {
        routes
            .service(workers::pull_facts)
            .service(receipts::ack_facts)
            .service(receipts::nack_facts)
            .service(receipts::extend_receipt)
            .service(manage::list_subscribers)
            .service(manage::get_subscriber)
            .service(manage::put_subscriber)
            .service(manage::patch_subscriber)
            .service(manage::delete_subscriber)
            .service(sample::test_webhook)
            .service(deliveries::list_deliveries)
            .service(deliveries::resend_fact)
            .service(deliveries::skip_fact)
            .service(deliveries::seek_subscriber);
    }
}
