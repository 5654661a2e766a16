-- Dynamic Resource Allocation.

ALTER TABLE node_books
    -- The devices of the node's ResourceSlices.
    ADD slices text,
    -- What those add to the cluster's capacity beyond the node's cards, so that it is quick to sum.
    ADD slices_capacity text,
    -- What ResourceClaims have booked of them.
    ADD bookings text;

-- The pod's ResourceClaims, each with its devices.
ALTER TABLE claims ADD resource_claims text;
