-- Ids for allocations, and the conversions of time that queries share.

-- Nothing looks an allocation up by id, so placement pays for no further index.
ALTER TABLE claims ADD id uuid NOT NULL DEFAULT gen_random_uuid();
-- NULL for an allocation that was ended by a release without ids.
ALTER TABLE claim_history ADD id uuid;

-- Each body is one expression, so the planner inlines the call.
CREATE FUNCTION epoch_millis(moment timestamptz) RETURNS bigint LANGUAGE sql STABLE PARALLEL SAFE
RETURN (date_part('epoch', moment) * 1000)::bigint;

CREATE FUNCTION from_epoch_millis(millis bigint) RETURNS timestamptz LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN to_timestamp(millis / 1000.0);

CREATE FUNCTION rfc3339(moment timestamptz) RETURNS text LANGUAGE sql STABLE PARALLEL SAFE
RETURN to_char(moment AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"');
