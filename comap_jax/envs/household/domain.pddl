
(define (domain household)
  (:requirements :adl :typing)
  (:types place item)
  (:predicates
    (at ?p - place) (listed ?p - place) (shut ?p - place) (washes ?p - place) (warms ?p - place)
    (in ?i - item ?p - place) (held ?i - item) (clean ?i - item) (hot ?i - item) (busy))
  (:action go
    :parameters (?from - place ?p - place)
    :precondition (and (at ?from) (listed ?p))
    :effect (and (not (at ?from)) (at ?p)))
  (:action open
    :parameters (?p - place)
    :precondition (and (at ?p) (shut ?p))
    :effect (not (shut ?p)))
  (:action take
    :parameters (?i - item ?p - place)
    :precondition (and (at ?p) (in ?i ?p) (not (shut ?p)) (not (busy)))
    :effect (and (not (in ?i ?p)) (held ?i) (busy)))
  (:action put
    :parameters (?i - item ?p - place)
    :precondition (and (at ?p) (held ?i) (not (shut ?p)))
    :effect (and (in ?i ?p) (not (held ?i)) (not (busy))))
  (:action wash
    :parameters (?i - item ?p - place)
    :precondition (and (at ?p) (washes ?p) (held ?i) (not (clean ?i)))
    :effect (clean ?i))
  (:action warm
    :parameters (?i - item ?p - place)
    :precondition (and (at ?p) (warms ?p) (held ?i) (not (hot ?i)))
    :effect (hot ?i)))
